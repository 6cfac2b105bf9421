"""The tags that `fresh` once put into an output's keys. No new one is made, but stores hold answers under them."""

from functools import cached_property

from rowmill.store.gc_roots import has_gc_root
from rowmill.store.store import Store


class Tags:
    def __init__(self, store: Store, lineage: str) -> None:
        """`lineage` is the name that an output shares with its samples, other formats and other dates."""
        self._store = store
        self._lineage = lineage
        self._note = store.note("tags", lineage)
        self.chosen: str | None = None
        """What the run's first plan took. Its later steps take the same."""

    @property
    def current(self) -> str:
        return self._note["tag"] if self._note else ""

    @property
    def unfinished(self) -> bool:
        """Whether the fresh run that made the tag never got to its end. The next one resumes it."""
        return self._note is not None and not self._note["published"]

    @cached_property
    def candidates(self) -> list[str]:
        """For an output that the store does not know, the tags that it may have had under another name."""
        tags = [] if self._note else sorted({note["tag"] for note in self._store.notes("tags")} - {""})
        # Runs that could make tags named their GC roots by lineage.
        return tags if tags and not has_gc_root(self._store, self._lineage) else []

    def adopt(self, tag: str) -> None:
        self._note = {"output": self._lineage, "tag": tag, "published": True}
        self._store.write_note("tags", self._lineage, self._note)

    def finish(self) -> None:
        if self.unfinished:
            self.adopt(self.current)
