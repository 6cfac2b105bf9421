"""What one run notes in the store beside its answers, from its plan to its end."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rowmill.errors import OutputRejected, Pending, StorageError
from rowmill.store.batches import BatchNotes
from rowmill.store.fresh import Fresh
from rowmill.store.gc_roots import GcRoot
from rowmill.store.tags import Tags


@dataclass(frozen=True)
class Ledger:
    tags: Tags
    fresh: Fresh
    gc_root: GcRoot
    batches: BatchNotes
    is_sample: bool
    writes: bool
    """False for a run that only looks, as `rowmill check` does."""

    def planned(self, plan_digest: str, keys: Path, tag: str) -> None:
        """Nothing is noted before this, so a run that is refused leaves the store as it was."""
        if self.writes:
            # Having no tag is not noted: with other rows or another prompt, the output may yet be found to have one.
            if tag and self.tags.candidates and not self.is_sample:
                self.tags.adopt(tag)
            self.gc_root.add(plan_digest, keys)
            self.fresh.record()

    def catch_up_with(self, copy: "Ledger") -> None:
        """Takes over what a copy of it has noted, in the process that made the plan."""
        for own, other in ((self.tags, copy.tags), (self.fresh, copy.fresh), (self.gc_root, copy.gc_root)):
            vars(own).update(vars(other))

    def finished(self) -> None:
        """Each of the run's requests has been asked, whether or not its output is published."""
        self.fresh.finish()
        self.batches.finish(is_sample=self.is_sample)
        if not self.is_sample:
            self.tags.finish()

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, StorageError):  # Each further try would take a minute.
            return
        with suppress(StorageError):
            if isinstance(error, OutputRejected):
                self.finished()
            elif error is not None and not isinstance(error, Pending):
                self.fresh.withdraw_if_unanswered()
            self.gc_root.release()
