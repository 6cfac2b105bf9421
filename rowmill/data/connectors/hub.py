"""Datasets on the Hugging Face Hub, streamed by the datasets package from one commit."""

import re
from collections.abc import Generator, Mapping
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rowmill._util.files import Location, options_for
from rowmill._util.secrets import redact, reveal
from rowmill.data.connectors.base import TableInput, cause_of
from rowmill.data.layouts import choose_split
from rowmill.errors import BadJob, InputRefused, RowmillError, require
from rowmill.job.formats import InputOptions

# A longer path names files in the repository, which are read as any others are.
_DATASET = re.compile(r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/\w+/\w+|[^/]+))?/?")
# Few, because a row may hold an image.
_ROWS_AT_ONCE = 256


def is_dataset(path: str) -> bool:
    return bool(_DATASET.fullmatch(path))


class HubDataset(TableInput):
    options = ("config", "split", "version")
    kind = "a dataset on the Hub"

    def __init__(self, path: str, options: InputOptions, storage_options: Mapping[str, Any]) -> None:
        found = _DATASET.fullmatch(path)
        assert found is not None
        if found["revision"] and options.version is not None:
            raise BadJob(f"input_options.version: {path} names a version already. Keep one.")
        self._path, self._repository = path.rstrip("/"), found["repository"]
        self._revision = unquote(found["revision"] or "") if options.version is None else str(options.version)
        self._options, self._storage_options = options, storage_options

    @property
    def name(self) -> str:
        return self._repository

    def folder(self) -> Location:
        return Location.of(self._path, self._storage_options)

    def read(self, limit: int | None) -> Generator[pa.RecordBatch, None, None]:
        require(self._path, "datasets", "datasets")
        import datasets
        from huggingface_hub import HfApi

        token = reveal(options_for("hf", self._storage_options)).get("token")
        try:
            # Looked up once, so that a push during the run cannot mix two versions' files.
            self.version = HfApi(token=token).dataset_info(self._repository, revision=self._revision or None).sha
            splits = datasets.load_dataset(
                self._repository, self._options.config, revision=self.version, streaming=True, token=token
            )
            dataset = splits[choose_split(list(splits), self._options.split, self._path)]
            features = dataset.features or datasets.Features()
            media = [name for name, one in features.items() if isinstance(one, datasets.Image | datasets.Audio)]
            metadata = features.arrow_schema.metadata if features else None
            for rows in dataset.with_format("arrow").iter(min(_ROWS_AT_ONCE, limit or _ROWS_AT_ONCE)):
                for name in media:
                    rows = rows.set_column(rows.column_names.index(name), name, self._with_content(rows[name]))
                yield from rows.replace_schema_metadata(metadata).to_batches()
        except RowmillError:
            raise
        except Exception as error:  # Its builders raise the errors of whichever library reads their files.
            remedy = "Check its name, input_options.config and version, and for a private one, HF_TOKEN."
            raise InputRefused(redact(f"{self._path}: it cannot be read: {cause_of(error)}. {remedy}")) from error

    def _with_content(self, cells: pa.ChunkedArray) -> pa.Array:
        """A repository of loose images gives only their addresses. Any other address is for image_access to judge."""
        own, values = f"hf://datasets/{self._repository}@{self.version}/", cells.to_pylist()
        for value in filter(None, values):
            if value["bytes"] is None and (value["path"] or "").startswith(own):
                value["bytes"] = Location.of(value["path"], self._storage_options).read()
                value["path"] = value["path"].removeprefix(own)
        return pa.array(values, cells.type)
