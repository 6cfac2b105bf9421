"""The store's root: its format version, its models' caches, and the notes on pinned models and tags."""

import hashlib
import json
import re
from typing import Any

from rowmill._util.files import Location
from rowmill._util.urls import is_hub_repository
from rowmill.errors import BadJob, StorageError
from rowmill.store.model_cache import ModelCache
from rowmill.types import Model

FORMAT = 1
_MARKER = "rowmill-store.json"
_NOTE = re.compile(r"[0-9a-f]{32}\.json")


def digest_of(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":"), default=str).encode()).hexdigest()


class Store:
    """A read-only store accepts notes and forgets them, so that a dry run can take the same path as a real one."""

    def __init__(self, root: Location, *, read_only: bool = False) -> None:
        if is_hub_repository(root.url):
            raise BadJob(
                f"store: {root} is a repository on the Hugging Face Hub, where each checkpoint would be a commit. "
                "Set store to a folder or a bucket. To keep answers that are there, copy them with `hf download`."
            )
        self.root = root
        self.read_only = read_only

    def exists(self) -> bool:
        """Raises BadJob for a store that a later Rowmill wrote."""
        marker = self._read(self.root / _MARKER)
        if marker and marker.get("format") != FORMAT:
            raise BadJob(
                f"{self.root}: this store has format {marker.get('format')}, and this Rowmill reads format {FORMAT}. "
                "Upgrade Rowmill, or name another store."
            )
        return marker is not None

    def create(self) -> None:
        if not self.exists():
            self._write(self.root / _MARKER, {"format": FORMAT})

    def model_cache(self, model: Model) -> ModelCache:
        # The name is only for people, so it leaves out what is not in the identity, such as a folder's path.
        label = re.sub(r"[^A-Za-z0-9.]+", "-", str(model.identity.get("model") or model.engine))[-48:].strip("-.")
        return ModelCache(self.root / "answers" / f"{label}-{digest_of(model.identity_in_keys)[:16]}")

    def model_caches(self) -> list[ModelCache]:
        return [ModelCache(self.root / "answers" / name) for name in sorted((self.root / "answers").list())]

    def note(self, kind: str, subject: Any) -> dict[str, Any] | None:
        return self._read(self._note_file(kind, subject))

    def notes(self, kind: str) -> list[dict[str, Any]]:
        files = [self.root / kind / name for name in (self.root / kind).list() if _NOTE.fullmatch(name)]
        return [note for file in files if (note := self._read(file))]

    def write_note(self, kind: str, subject: Any, note: dict[str, Any]) -> None:
        self._write(self._note_file(kind, subject), note)

    def _note_file(self, kind: str, subject: Any) -> Location:
        return self.root / kind / f"{digest_of(subject)[:32]}.json"

    def _write(self, file: Location, value: dict[str, Any]) -> None:
        if not self.read_only:
            file.write(json.dumps(value, indent=1).encode() + b"\n")

    def _read(self, file: Location) -> dict[str, Any] | None:
        try:
            return dict(json.loads(file.read()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            # Guessing could bring back answers that --fresh retired, or move a pinned model.
            raise StorageError(
                f"{file} is damaged. Restore it, or delete it to let Rowmill write a new one; no answer is in it."
            ) from error


class HeldNotes(Store):
    """The same store, whose new notes wait until `write`, and can be taken back after it."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.root, read_only=True)
        self._store = store
        self._held: list[tuple[str, Any, dict[str, Any]]] = []
        self._replaced: list[tuple[str, Any, dict[str, Any]]] = []

    def write_note(self, kind: str, subject: Any, note: dict[str, Any]) -> None:
        self._held.append((kind, subject, note))

    def write(self) -> None:
        for kind, subject, note in self._held:
            if (earlier := self.note(kind, subject)) and earlier != note:
                self._replaced.append((kind, subject, earlier))
            self._store.write_note(kind, subject, note)

    def undo(self) -> None:
        for kind, subject, note in self._replaced:
            self._store.write_note(kind, subject, note)
