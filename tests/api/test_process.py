"""A library call leaves its process as it was, and loads only what it needs. Each test has a new process."""

import os
import subprocess
import sys

from support.loopback import SETTINGS

STATE = """
import csv, gc, logging, os, resource, signal, sys, threading, warnings
import aiohttp, duckdb, fsspec, numpy, pandas, pyarrow  # Some of them set things up as they are imported.

resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

def state():
    loggers = [logging.getLogger(name) for name in (None, "rowmill")]
    return {
        "environment": dict(os.environ),
        "loggers": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "csv": csv.field_size_limit(),
        "path": list(sys.path),
        "warnings": list(warnings.filters),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "gc": (gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()),
        "folder": os.getcwd(),
    }
"""


def python(code, folder, *args):
    # Rowmill's own defaults would show in the environment only where the variables are unset.
    unset = [name for name in SETTINGS if name.startswith(("PREFECT_", "GX_", "VLLM_", "RAY_", "HF_"))]
    env = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run([sys.executable, "-c", code, *args], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_importing_and_running_change_nothing_and_keep_no_secret(server, tmp_path):
    (tmp_path / "in.csv").write_text(f"text\n{'long ' * 50_000}\n")
    (tmp_path / "shapes.py").write_text("def record(row, answer):\n    return {'said': answer['output'][:9]}\n")
    code = """
before = state()
import rowmill
from rowmill._util.secrets import redact
job = rowmill.Job(input="in.csv", url=sys.argv[1], model="m", input_column="text", formatter="shapes:record")
job.model_dump(mode="json")
print(redact("hunter2-password"))
rowmill.check(job)
print(rowmill.run(job).to_list(), redact("hunter2-password"))
print([name for name, value in state().items() if value != before[name]])
"""
    said = python(STATE + code, tmp_path, server.url.replace("//", "//me:hunter2-password@"))
    assert said == ["hunter2-password", "[{'said': 'echo long'}] hunter2-password", "[]"]


def test_a_long_import_leaves_the_collector_as_the_caller_had_it(tmp_path):
    code = """
import contextlib, gc
from rowmill._util.process import long_import
with contextlib.suppress(ImportError), long_import():
    with long_import():
        import colorsys
    print(gc.isenabled())
    raise ImportError
print(gc.isenabled(), gc.get_freeze_count())
gc.disable()
gc.freeze()
with long_import():
    import wave
print(gc.isenabled(), gc.get_freeze_count() > 0)
"""
    assert python(code, tmp_path) == ["False", "True 0", "False True"]


def test_importing_the_flows_turns_prefects_reporting_off_and_sets_no_variable(tmp_path):
    code = """
import os
before = dict(os.environ)
from rowmill.flows import infer_dataset
from prefect.settings import get_current_settings
settings = get_current_settings()
print(settings.server.analytics_enabled, settings.cloud.enable_orchestration_telemetry)
print(settings.server.ephemeral.startup_timeout_seconds, dict(os.environ) == before)
"""
    assert python(code, tmp_path) == ["False False", "180 True"]


def test_stored_rows_reach_a_frame_without_prefect_great_expectations_or_torch(server, tmp_path):
    code = """
import sys, pandas, rowmill
frame = pandas.DataFrame({"text": [f"row {number}" for number in range(1000)]})
result = rowmill.run(input=frame, url=sys.argv[1], model="m", prompt="{{ text }}")
print(result.manifest["rows"]["reused"], result.to_pandas()["output"][999])
print({"prefect", "great_expectations", "torch", "transformers", "polars", "datasets"} & set(sys.modules))
"""
    assert python(code, tmp_path, server.url) == ["0 echo row 999", "set()"]
    assert python(code, tmp_path, server.url) == ["1000 echo row 999", "set()"]
