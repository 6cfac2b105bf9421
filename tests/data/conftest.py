from pathlib import Path

import pytest

from rowmill.data import export, ingest
from rowmill.errors import InputRefused
from rowmill.job.formats import OutputOptions
from rowmill.job.job import Job
from rowmill.job.split import input_settings


class Data:
    """Writes files into a test's folder, and reads them as a job would."""

    def __init__(self, folder):
        self.folder = folder

    def file(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read(self, path, *, columns=("text",), limit=None, mark=False, schema=None, **options):
        checks = {"on_invalid": "mark" if mark else "refuse"}
        job = Job(input=str(path), model="m", checks=checks, input_schema=schema or {}, input_options=options)
        return ingest(input_settings(job), self.folder / ".scratch", limit=limit, columns=columns)

    def rows(self, path, **settings):
        return [record for batch in self.read(path, **settings).partitions() for record in batch.records()]

    def column(self, path, name="text", **settings):
        return [row.get(name) for row in self.rows(path, **settings)]

    def problems(self, path, **settings):
        batches = self.read(path, mark=True, **settings).partitions()
        return {batch.start + index: str(why) for batch in batches for index, why in batch.failures.items()}

    def refusal(self, path, **settings):
        with pytest.raises(InputRefused) as refused:
            self.read(path, **settings)
        return str(refused.value)

    def export(self, ingested, format, **options):
        return Path(export(ingested, self.folder / ".out", format, OutputOptions(**options), parts=False).files[0])


@pytest.fixture
def data(tmp_path):
    return Data(tmp_path)


@pytest.fixture(params=[7, 64, 2**20], ids=lambda size: f"blocks-of-{size}")
def any_block_size(request, monkeypatch):
    """Moves the ends of the blocks that text is read in, once the header is settled, into the rows."""
    from rowmill.data.readers.text import Text

    decode = Text._decode

    def in_pieces(text):
        for block in decode(text):
            yield block[:200]
            yield from (block[at : at + request.param] for at in range(200, len(block), request.param))

    monkeypatch.setattr(Text, "_decode", in_pieces)
