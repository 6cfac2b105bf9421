"""The checks use only Great Expectations' public names, and leave the caller's process as it was."""

import ast
import subprocess
import sys
from pathlib import Path

import great_expectations as gx
import pandas as pd
from great_expectations.data_context import project_manager

import rowmill.validation
from rowmill.types import Failure

ALLOWED_IMPORTS = {
    "great_expectations.expectations",
    "great_expectations.data_context.EphemeralDataContext",
    "great_expectations.data_context.types.base.DataContextConfig",
    "great_expectations.data_context.types.base.InMemoryStoreBackendDefaults",
    # These two are exported, but not marked as public. Nothing else can leave a process without a current context.
    "great_expectations.data_context.set_context",
    "great_expectations.exceptions.DataContextRequiredError",
}

SCRIPT = """
import logging, os, sys, warnings
from rowmill.data.failure_share import Baseline
from rowmill.data.table import Table
from rowmill.job import Job
from rowmill.job.split import check_settings
from rowmill.validation import check_input, check_output, preload, validate_checks

def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event, arguments)
        raise OSError("no network")

def state():
    loggers = [(log.level, list(log.handlers)) for log in map(logging.getLogger, ["", "great_expectations"])]
    return dict(os.environ), list(warnings.filters), warnings.showwarning, loggers

sys.addaudithook(refuse_the_network)
os.environ.pop("GX_ANALYTICS_ENABLED")
job, table = check_settings(Job(input="unread.csv", model="any", checks={checks!r})), {table!r}
before = state()
preload(job)
validate_checks(job, table.schema)
print(check_input(job, table)[0].passed, check_output(job, table).passed)
assert state() == before, (before[1:], state()[1:])
"""


def in_a_new_process(bench, checks, afterwards):
    """What it prints when it checks three rows, of which one failed."""
    _, table = bench.load({"id": [1, 1, 2]})
    table = table.marked([(2, Failure("HTTP 500", "bad"))])
    script = SCRIPT.format(checks=checks, table=table) + afterwards
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    return (done.stdout + done.stderr).splitlines()


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_public_names_are_imported_from_great_expectations():
    files = Path(rowmill.validation.__file__).parent.rglob("*.py")
    names = {name for file in files for name in imported_names(file) if name.startswith("great_expectations")}
    assert names == ALLOWED_IMPORTS


def test_a_job_without_expectations_loads_neither_great_expectations_nor_pandas(bench):
    afterwards = "print({'great_expectations', 'pandas'} & set(sys.modules))"
    assert in_a_new_process(bench, {}, afterwards) == ["True False", "set()"]


def test_expectations_print_nothing_send_nothing_and_leave_the_process_as_it_was(bench):
    checks = [
        bench.expect("column_values_to_be_between", column="id", min_value=2, row_condition="id > 0"),
        bench.expect("column_values_to_be_json_parseable", column="id"),
        bench.expect("column_values_to_match_strftime_format", column="id", strftime_format="%Y"),
    ]
    afterwards = """
from great_expectations.data_context import project_manager
try:
    project_manager.get_current_project()
except Exception as error:
    print(type(error).__name__)
logging.captureWarnings(True)
print(warnings.showwarning.__module__)
"""
    printed = in_a_new_process(bench, {"input": checks}, afterwards)
    assert printed == ["False False", "DataContextRequiredError", "logging"]


def test_the_callers_own_context_stays_current_and_still_works(bench, capsys):
    context = gx.get_context(mode="ephemeral")
    asset = context.data_sources.add_pandas("mine").add_dataframe_asset("mine")
    batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": pd.DataFrame({"n": [7]})})
    expectation = gx.expectations.ExpectColumnValuesToBeBetween(column="n", min_value=5)

    verdict, _ = bench.input({"n": [1]}, expectation)

    assert not verdict.passed
    assert capsys.readouterr() == ("", "")
    assert project_manager.get_current_project() is context
    assert list(context.data_sources.all()) == ["mine"]
    assert batch.validate(expectation).success
