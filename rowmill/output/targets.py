"""Where a run's files go."""

import posixpath
from dataclasses import dataclass

from rowmill import data as datasets
from rowmill._util.files import Location
from rowmill.errors import BadJob
from rowmill.job import Job
from rowmill.job.split import input_settings


@dataclass(frozen=True)
class Targets:
    output: Location
    format: str
    is_folder: bool
    store: Location

    @classmethod
    def of(cls, job: Job) -> "Targets":
        if job.output:
            output = Location.of(job.output, job.storage_options)
        elif datasets.is_single_file(input_settings(job)):
            source = Location.of(job.input, job.storage_options)
            output = source.parent / f"{datasets.stem(source.name)}_output.jsonl"
        else:
            raise BadJob("output: only a single input file has a default output. Name a file or a folder.")
        format = None if (job.output or "").endswith("/") else datasets.output_format(output.name)
        store = Location.of(job.store, job.storage_options) if job.store else output.parent / ".rowmill"
        return cls(output, format or job.output_options.format, format is None, store)

    def variant(self, word: str) -> "Targets":
        """The targets of `<stem>.<word>.<ext>`, as for a sample."""
        name = f"{self._stem}.{word}{self.output.name.removeprefix(self._stem)}"
        return Targets(self.output.parent / name, self.format, self.is_folder, self.store)

    def beside(self, name: str) -> Location:
        """`<output>.<name>`, or `_<name>` inside a folder output, where readers of the parts skip it."""
        return self.output / f"_{name}" if self.is_folder else self.output.parent / f"{self.output.name}.{name}"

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

    def refuse_overlap(self, job: Job) -> None:
        """The next run would otherwise read this one's output as input."""
        outputs = [targets.output for targets in (self, self.variant("sample"), self.variant("rejected"))]
        files = [output / f"part-00000-00000000.{self.format}" if self.is_folder else output for output in outputs]
        files.append(self.store / "answers" / "model" / "0.parquet")
        if job.payload_log != "off":
            files.append(self.beside("payloads") / "0.jsonl")
        for file in files:
            if datasets.would_read(input_settings(job), file):
                raise BadJob(
                    f"output: the input pattern would match {file}, and read it as input. "
                    "Put the output and the store somewhere else, or narrow the pattern."
                )
