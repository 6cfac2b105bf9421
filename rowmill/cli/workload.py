"""`rowmill workload`."""

import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import click

from rowmill._util.humanize import count
from rowmill._util.scratch import replacing
from rowmill.errors import BadJob, StorageError

_POSITIVE: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N"}


def _finite(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


@click.command(context_settings={"show_default": True})
@click.option("--model", required=True, help="A Hugging Face name or a folder. No weights are read.")
@click.option("--revision", help="A hub branch, tag or commit.")
@click.option("--requests", "-n", **_POSITIVE, required=True, help="How many requests to write.")
@click.option("--input-length", **_POSITIVE, default=2048, help="Tokens in each prompt.")
@click.option("--output-length", **_POSITIVE, default=128, help="Tokens in each answer; with a skew, their median.")
@click.option("--prefix-length", **_POSITIVE, help="Share this many of each prompt's first tokens.")
@click.option("--prefixes", **_POSITIVE, help="How many shared prefixes; requests take them in turn. Default: 1.")
@click.option(
    "--output-skew",
    type=click.FloatRange(0, 10),
    default=0.0,
    callback=_finite,
    metavar="SIGMA",
    help="Draw output lengths from a log-normal distribution with this sigma.",
)
@click.option("--max-output-length", **_POSITIVE, help="Cut skewed lengths here. Default: where the context ends.")
@click.option("--max-model-len", **_POSITIVE, help="The context, if the engine is given another than the model's.")
@click.option("--block-size", **_POSITIVE, default=16, help="Tokens for each of runtime_block_ids.")
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    callback=_finite,
    metavar="T",
    help="Put this in each body. Default: left to the server.",
)
@click.option("--seed", type=int, default=0, help="The same seed and options give the same file.")
@click.option("--output", "-o", default="-", metavar="FILE", help="A local file, or - for standard output.")
def workload(model: str, revision: str | None, max_model_len: int | None, output: str, **shape: Any) -> None:
    """Write a test load: simultaneous token-id requests of exact lengths, as JSON Lines.

    No prompt has a special token, and each starts with a different token, so that no prefix is shared unless
    --prefix-length asks for it. To run the load:

    \b
      rowmill run --input FILE --mode raw --body-column body --model MODEL
    """
    from rowmill.cli.workload_generator import Vocabulary, Workload

    target = Path(output).expanduser()
    if "://" in output or (output != "-" and target.exists() and not target.is_file()):
        raise BadJob(f"--output: {output} is not a local file. Name one, or leave it out and use standard output.")
    load, vocabulary = Workload(**shape), Vocabulary.of(model, revision)
    lines = load.lines(replace(vocabulary, context=max_model_len or vocabulary.context))
    if output == "-":
        _write(lines, sys.stdout.buffer)
        return
    try:
        with replacing(target) as temporary, temporary.open("wb") as file:
            _write(lines, file)
    except OSError as error:
        raise StorageError(f"{output}: cannot write: {error.strerror}. Name another file, or free space.") from error
    click.echo(f"Wrote {count(load.requests, 'request')} to {output}.", err=True)


def _write(lines: Iterable[dict[str, Any]], file: IO[bytes]) -> None:
    import orjson

    file.writelines(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in lines)
    file.flush()
