"""Where a run's files go."""

import os
import posixpath
import re
from dataclasses import dataclass, field

from rowmill._util.files import Location
from rowmill._util.urls import cannot_hold_a_store, is_hub_repository
from rowmill.data import output_format, single_file, stem, would_read
from rowmill.data.connectors import addressed_table
from rowmill.data.connectors.base import TableOutput
from rowmill.data.connectors.database import database_at
from rowmill.data.connectors.delta import DeltaLake
from rowmill.data.connectors.sql import SqlTable
from rowmill.data.writers import WRITERS
from rowmill.errors import BadJob
from rowmill.job.settings import InputSettings, OutputSettings

STORE = ".rowmill"
_PART = re.compile(rf"part-\d{{5,}}-[0-9a-f]{{8}}\.({'|'.join(WRITERS)})")


def has_default_output(source: InputSettings) -> bool:
    return not source.in_memory and single_file(source) is not None


def _default_output(source: InputSettings) -> Location:
    file = None if source.in_memory else single_file(source)
    if file is None:
        raise BadJob("output: only a single input file has a default output. Name a file or a folder.")
    folder = Location.of(".") if is_hub_repository(source.path) else file.parent
    return folder / f"{stem(file.name)}_output.jsonl"


@dataclass(frozen=True)
class Targets:
    output: Location
    format: str
    is_folder: bool
    store: Location
    variant_of: "Targets | None" = field(default=None, compare=False, repr=False)
    table: TableOutput | None = field(default=None, compare=False, repr=False)
    """A Delta table, whose folder `output` is, or a database's, for which `output` only stands in."""

    @classmethod
    def of(cls, settings: OutputSettings, source: InputSettings) -> "Targets":
        path, options = settings.path or "", settings.options
        store = Location.of(settings.store, settings.storage_options) if settings.store else None
        if store is None and cannot_hold_a_store(path):
            store = Location.of(STORE)
        if database := database_at(path, options.table, settings.storage_options, field="output"):
            if not options.table:
                raise BadJob(f"output: {database.url} is a database. Set output_options.table to the table to replace.")
            if options.format == "delta":
                raise BadJob("output_options.format: it has no effect, since the output is a database. Leave it out.")
            read = None if source.in_memory else addressed_table(source)
            database.input = read if isinstance(read, SqlTable) else None
            output = database.stand_in(store)
            store = store or Location.of(output.parent.path) / STORE
            return cls(output, "sql", is_folder=False, store=store, table=database)
        output = Location.of(path, settings.storage_options) if path else _default_output(source)
        format = None if path.endswith("/") else output_format(output.name)
        store = store or output.parent / STORE
        if options.format == "delta":
            if format:
                raise BadJob(f"output: a Delta table is a folder, and {output} is named as a file. End it with /.")
            table = DeltaLake(output, path, settings.storage_options)
            return cls(output, "delta", is_folder=True, store=store, table=table)
        return cls(output, format or options.format, is_folder=format is None, store=store)

    @property
    def url(self) -> str:
        return self.table.url if self.table else self.output.url

    @property
    def own_table(self) -> TableOutput | None:
        """The job's, also for a sample, which is a trial of the output too."""
        return (self.variant_of or self).table

    def __str__(self) -> str:
        """For messages."""
        return self.url if "://" in self.url else str(Location.of(self.url))

    def variant(self, word: str) -> "Targets":
        """The targets of `<stem>.<word>.<ext>`, as for a sample. Those of a table are a Parquet file's."""
        if self.table:
            file = self.output.parent / f"{self._stem}.{word}.parquet"
            return Targets(file, "parquet", is_folder=False, store=self.store, variant_of=self)
        name = f"{self._stem}.{word}{self.output.name.removeprefix(self._stem)}"
        return Targets(self.output.parent / name, self.format, self.is_folder, self.store, variant_of=self)

    def beside(self, name: str) -> Location:
        """`<output>.<name>`, or `_<name>` inside a folder output, where readers of the parts skip it."""
        place = self.output / f"_{name}" if self.is_folder else self.output.parent / f"{self.output.name}.{name}"
        return self.protected(place)

    def protected(self, place: Location) -> Location:
        """The same place, where what is written is no more readable than this output, or a variant's original."""
        if not self.output.is_local:
            return place
        if self.variant_of:
            place = self.variant_of.protected(place)
        if not self.is_folder:
            # A link may lead into a private folder, which the files beside the link are not in.
            is_link = os.path.islink(self.output.path)
            folders = [Location.of(os.path.realpath(self.output.path)).parent] if is_link else []
            return place.as_private_as(self.output, *folders)
        is_inside = f"{place.path}/".startswith(f"{self.output.path}/")
        parts = [self.output / name for name in self.part_names()] if os.access(self.output.path, os.R_OK) else []
        return place.as_private_as(*parts, *([] if is_inside else [self.output]))

    def part_names(self) -> set[str]:
        """Of the parts that are in the folder now, whichever run wrote them."""
        return {name for name in self.output.list() if _PART.fullmatch(name)}

    @property
    def example_file(self) -> Location:
        """The output, or a name that a part of it could have."""
        return self.output / f"part-00000-00000000.{self.format}" if self.is_folder else self.output

    @property
    def lock(self) -> Location:
        """Held while the output, its manifest or its report changes."""
        return self.output / ".rowmill-lock" if self.is_folder else self.output.parent / f".{self.output.name}.lock"

    @property
    def manifest(self) -> Location:
        return self.beside("manifest.json")

    @property
    def name_in_store(self) -> str:
        """The output without its format, relative to the store where possible, so that both can move together."""
        place = self.output.parent / self._stem
        if place.fs.protocol == self.store.fs.protocol:
            return posixpath.relpath(f"/{place.path}", f"/{self.store.path}")
        return place.url

    @property
    def _stem(self) -> str:
        return self.output.name if self.is_folder or self.table else posixpath.splitext(self.output.name)[0]

    def refuse_overlap(self, source: InputSettings, *, logs_payloads: bool) -> None:
        """The next run would otherwise read this one's output as input."""
        if self.format == "delta" and not source.in_memory and would_read(source, self.example_file):
            raise BadJob(
                f"output: {self} is the input, or is inside it, and a run would replace its rows. Name another."
            )
        files = [targets.example_file for targets in (self, self.variant("sample"), self.variant("rejected"))]
        files.append(self.store / "answers" / "model" / "0.parquet")
        if logs_payloads:
            files.append(self.beside("payloads") / "0.jsonl")
        for file in files:
            if not source.in_memory and would_read(source, file):
                raise BadJob(
                    f"output: the input pattern would match {file}, and read it as input. "
                    "Put the output and the store somewhere else, or narrow the pattern."
                )
