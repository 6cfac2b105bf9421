"""Where a run's files go."""

import os
import posixpath
import re
from dataclasses import dataclass, field

from rowmill._util.files import Location
from rowmill.data import is_single_file, output_format, stem, would_read
from rowmill.data.writers import WRITERS
from rowmill.errors import BadJob
from rowmill.job.settings import InputSettings, OutputSettings

STORE = ".rowmill"
_PART = re.compile(rf"part-\d{{5,}}-[0-9a-f]{{8}}\.({'|'.join(WRITERS)})")


def has_default_output(source: InputSettings) -> bool:
    return not source.in_memory and is_single_file(source)


@dataclass(frozen=True)
class Targets:
    output: Location
    format: str
    is_folder: bool
    store: Location
    variant_of: "Targets | None" = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, settings: OutputSettings, source: InputSettings) -> "Targets":
        if settings.path:
            output = Location.of(settings.path, settings.storage_options)
        elif has_default_output(source):
            file = Location.of(source.path, source.storage_options)
            output = file.parent / f"{stem(file.name)}_output.jsonl"
        else:
            raise BadJob("output: only a single input file has a default output. Name a file or a folder.")
        format = None if (settings.path or "").endswith("/") else output_format(output.name)
        store = Location.of(settings.store, settings.storage_options) if settings.store else output.parent / STORE
        return cls(output, format or settings.options.format, is_folder=format is None, store=store)

    def variant(self, word: str) -> "Targets":
        """The targets of `<stem>.<word>.<ext>`, as for a sample."""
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
        return self.output.name if self.is_folder else posixpath.splitext(self.output.name)[0]

    def refuse_overlap(self, source: InputSettings, *, logs_payloads: bool) -> None:
        """The next run would otherwise read this one's output as input."""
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
