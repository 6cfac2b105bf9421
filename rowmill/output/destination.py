"""Where a run's rows go, and what the store notes once they are there."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from rowmill.data import Table, export
from rowmill.job.settings import OutputSettings
from rowmill.modes import Mode
from rowmill.output.formatters import formatted
from rowmill.output.publish import withdraw
from rowmill.output.targets import Targets
from rowmill.store import ModelCache, Store
from rowmill.store.compaction import compact
from rowmill.store.ledger import Ledger


@dataclass(frozen=True)
class Output:
    """A run's rows, ready to be checked and published."""

    table: Table
    """The input's columns and the added ones, which is what the checks see."""
    records: Table
    """What `select` or the formatter made of them."""
    files: tuple[str, ...] = ()
    """The records as they will be published."""
    neutralised_cells: int = 0


@dataclass(frozen=True)
class Destination:
    settings: OutputSettings
    targets: Targets | None
    """None when the rows only go back to a Python caller."""
    store: Store
    caches: tuple[ModelCache, ...]
    lineage: str
    """The name that this output shares with its samples, its other formats and, if it is dated, its other dates."""
    ledgers: tuple[Ledger, ...]
    """In the order of their steps."""
    is_sample: bool
    scratch: Path

    def rehearse(self, names: list[str] | None) -> None:
        """Raises BadJob or StorageError if the output is a table that these columns, or any, cannot replace."""
        if self.targets and (table := self.targets.own_table):
            table.rehearse(names)

    def prepare(self, table: Table, published: Table, mode: Mode | None) -> Output:
        records = formatted(published, self.settings, mode, self.scratch / "records")
        if self.targets is None:
            return Output(table, records)
        if self.targets.table:
            self.targets.table.refuse_names(records.schema.names)
        # A table's rows are a file too: to keep if they are rejected, and for the manifest's digest.
        format, is_folder = ("parquet", False) if self.targets.table else (self.targets.format, self.targets.is_folder)
        exported = export(records, self.scratch / "files", format, self.settings.options, parts=is_folder)
        return Output(table, records, exported.files, exported.neutralised)

    def tidy_after_publishing(self) -> None:
        for ledger in self.ledgers:
            ledger.finished()
        # Without an output, a call on other rows replaces nothing, so the earlier call's answers stay protected.
        if self.targets:
            withdraw(self.targets.variant("rejected"))
            for ledger in self.ledgers:
                ledger.gc_root.replace_earlier()
        shutil.rmtree(self.scratch / "files", ignore_errors=True)

    def compact(self) -> None:
        for cache in {cache.folder.name: cache for cache in self.caches}.values():
            compact(cache)
