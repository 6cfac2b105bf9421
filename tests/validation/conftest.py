import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.data import ingest
from rowmill.job import Job
from rowmill.job.split import check_settings, input_settings
from rowmill.types import Failure
from rowmill.validation import check_input, check_output


class Bench:
    """Saves data as a user's file, ingests it and checks it."""

    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()

    @staticmethod
    def expect(name, **kwargs):
        return {"type": f"expect_{name}", "kwargs": kwargs}

    def _job(self, path="unread.csv", *, job=None, **checks):
        settings = {"model": "any", "scratch": str(self.folder / "scratch [1]")} | (job or {})
        return Job(input=str(path), checks=checks, **settings)

    def job(self, **fields):
        return check_settings(self._job(**fields))

    def load(self, data, *, job=None, **checks):
        """Text is a CSV file, a list is JSON Lines, and columns are Parquet."""
        folder = self.folder / str(next(self._numbers))
        (folder / "table").mkdir(parents=True)
        if isinstance(data, str):
            (path := folder / "rows.csv").write_text(data)
        elif isinstance(data, list):
            (path := folder / "rows.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in data))
        else:
            pq.write_table(pa.table(data), path := folder / "rows.parquet")
        made = self._job(path, job=job, **checks)
        return check_settings(made), ingest(input_settings(made), folder / "table")

    def input(self, data, *expectations, job=None, **checks):
        return check_input(*self.load(data, job=job, input=list(expectations), **checks))

    def one(self, data, name, job=None, **kwargs):
        return self.input(data, self.expect(name, **kwargs), job=job)[0].results[0]

    def output(self, columns, *expectations, job=None, **checks):
        error = f"{(job or {}).get('output_column', 'output')}_error"
        columns = {error: pa.nulls(len(pa.table(columns)), pa.string())} | columns
        _, table = self.load(columns, job={"output_column": "elsewhere"})
        errors = enumerate(pa.table(columns)[error].to_pylist())
        table = table.marked((row, Failure(*text.split(": ", 1))) for row, text in errors if text)
        return check_output(self.job(job=job, output=list(expectations), **checks), table)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("checks"))
