"""One model's answers: a folder of immutable Parquet files, each named by the digest of its bytes."""

import hashlib
import logging
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill._util.files import Location
from rowmill.store.answers import Answer
from rowmill.store.probe import Probe
from rowmill.types import Request

log = logging.getLogger(__name__)

SCHEMA = pa.schema(
    {
        "key": pa.binary(),
        "payload": pa.large_binary(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int64(),
        "completion_tokens": pa.int64(),
        "max_tokens": pa.int64(),
        "round": pa.int32(),
        "written": pa.int64(),
        "checkpoint": pa.int64(),
    }
)
REPETITIVE = SCHEMA.names[2:]
_NAME = re.compile(r"\d{13}-[0-9a-f]{8}-([0-9a-f]{32})\.parquet")
_PROBES_AT_ONCE = 8


class Damaged(Exception):
    """A file's bytes are not the ones that were written."""


class ModelCache:
    def __init__(self, folder: Location, server_id: int = 0, writer: str | None = None) -> None:
        """The answers that are added through this object carry `server_id`, and its files' names `writer`."""
        self.writer = writer
        self.folder = folder
        self.server_id = server_id

    @property
    def store_root(self) -> Location:
        return self.folder.parent.parent

    def files(self) -> dict[str, int]:
        """The size of each answer file, by name."""
        return {name: entry["size"] for name, entry in sorted(self.folder.list().items()) if _NAME.fullmatch(name)}

    def files_by(self, writer: str, since: float = 0) -> list[str]:
        """`writer` is 8 hexadecimal digits, and `since` a time by the clock of its machine."""
        return [name for name in self.files() if name[14:22] == writer and int(name[:13]) >= int(since * 1000)]

    def add(self, answered: Sequence[tuple[Request, Answer]], max_tokens: int) -> tuple[str, int]:
        """Writes one checkpoint, and returns its name and size."""
        requests, answers = zip(*answered, strict=True)
        count = len(answered)
        columns = [
            [request.key for request in requests],
            *zip(*answers, strict=True),
            [max_tokens] * count,
            [request.round for request in requests],
            [time.time_ns() // 1000] * count,
            [self.server_id << 32 | secrets.randbits(32)] * count,
        ]
        return self.write(iter(pa.table(columns, schema=SCHEMA).to_batches()))

    def write(self, batches: Iterator[pa.RecordBatch]) -> tuple[str, int]:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(
            sink,
            SCHEMA,
            compression="zstd",
            write_statistics=False,
            use_dictionary=REPETITIVE,
            write_page_checksum=True,
        ) as writer:
            for group in _row_groups(batches):
                writer.write_table(group)
        content = sink.getvalue().to_pybytes()
        name = f"{time.time_ns() // 1_000_000:013d}-{self.writer or secrets.token_hex(4)}-{_digest(content)}.parquet"
        (self.folder / name).write(content)
        return name, len(content)

    def read(self, name: str) -> pq.ParquetFile:
        """Raises FileNotFoundError when the file was compacted away, Damaged, or StorageError."""
        for _ in range(2):  # A short read must not pass for damage.
            content = (self.folder / name).read()
            if name.endswith(f"-{_digest(content)}.parquet"):
                return pq.ParquetFile(pa.BufferReader(content))
        raise Damaged(name)

    def read_all(self, seen: set[str], probe: Probe | None = None) -> Iterator[pq.ParquetFile]:
        """Every whole file that is not in `seen`, which it extends, and that `probe` does not rule out.

        Safe while other runs write and compact.
        """
        # One listing can miss both a compacted file and the files that it replaced; the one after it has the new file.
        quiet_passes = 0
        while quiet_passes < 2:
            quiet_passes += 1
            new = {name: size for name, size in self.files().items() if name not in seen}
            seen.update(new)
            for name in self._not_ruled_out(new, probe) if probe else new:
                try:
                    yield self.read(name)
                except FileNotFoundError:
                    quiet_passes = 0
                except Damaged:
                    log.warning(
                        "%s is damaged, so its rows are asked again. `rowmill store prune` removes it.",
                        self.folder / name,
                    )

    def _not_ruled_out(self, files: dict[str, int], probe: Probe) -> list[str]:
        threads = ThreadPoolExecutor(_PROBES_AT_ONCE, "probe")
        try:
            verdicts = {
                name: threads.submit(copy_context().run, probe.rules_out, self.folder / name, size)
                for name, size in files.items()
            }
            return [name for name, is_ruled_out in verdicts.items() if not is_ruled_out.result()]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _row_groups(batches: Iterator[pa.RecordBatch], most_bytes: int = 16 << 20) -> Iterator[pa.Table]:
    """Readers hold one row group in memory at a time."""
    group: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= most_bytes:
            yield pa.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pa.Table.from_batches(group)
