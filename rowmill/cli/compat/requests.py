"""`rowmill requests`: batchelor's command line."""

import glob
import os
from collections.abc import Callable
from typing import Any

import click

from rowmill.cli.console import Console, F, log_options
from rowmill.cli.run import run_job
from rowmill.job.job_file import load_job

_FILES = (".jsonl", ".ndjson", ".parquet", ".csv", ".tsv")
_COUNT = click.IntRange(1)


def _option(flag: str, help: str, **settings: Any) -> Callable[[F], F]:
    variable = flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, help=help, **settings)


@click.command()
@_option("--url", "The full address to post to.", default="http://localhost:8080/v1/completions")
@_option("--requests-path", "JSON lines: a file, a folder, or the start of their names.", required=True)
@_option("--output-path", "A .jsonl file, or a folder for part-*.jsonl. Default: <stem>_output.jsonl.")
@_option("--flush-every", "Checkpoint after this many answers at most, and put this many in a part.", type=_COUNT)
@_option("--concurrency", "The most requests in flight.", type=_COUNT, default=100)
@_option("--ignore-fields", "Keys to leave out of the posted body, as a,b. The output keeps them.")
@_option("--timeout", "Seconds to wait for a reply.", type=click.FloatRange(0, min_open=True), default=1200)
@click.option("--api-key-env", help="The name of the variable that holds the server's key.")
@log_options
def requests(
    url: str,
    requests_path: str,
    output_path: str | None,
    flush_every: int | None,
    concurrency: int,
    ignore_fields: str | None,
    timeout: float,
    api_key_env: str | None,
    log_file: str | None,
    debug: bool,
) -> None:
    """Post each JSON line as it is, and write {"request", "response"} or {"request", "error"} for each."""
    fields = {
        "mode": "raw",
        "url": url,
        "api_key_env": api_key_env,
        "input": _with_prefix(requests_path),
        "input_options": {"format": "jsonl"},
        "output": output_path if not output_path or output_path.endswith(("/", *_FILES)) else f"{output_path}/",
        "output_options": {"part_rows": flush_every} if flush_every else {},
        # No record shows this name, and a body must be free to have a field called output.
        "output_column": "rowmill_reply",
        "formatter": "request-response",
        "ignore_fields": [name.strip() for name in (ignore_fields or "").split(",") if name.strip()],
        "flush_every": flush_every,
        "concurrency": concurrency,
        "request_timeout": timeout,
        "checks": {"max_failed_fraction": 1},
    }
    run_job(load_job(None, fields), Console(log_file, debug))


def _with_prefix(path: str) -> str:
    """An input on an object store may be a prefix already. This lets a local one be."""
    local = os.path.expanduser(path)
    is_prefix = "://" not in path and not os.path.exists(local) and glob.glob(f"{glob.escape(local)}*")
    return f"{path}*" if is_prefix else path
