"""Scratch files on their way between machines that share no disk."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

from rowmill._util.files import Location
from rowmill.errors import StorageError

T = TypeVar("T")

_TRANSFERS_AT_ONCE = 8


class SharedFiles:
    """One process's scratch folder, and the run's folder in the store. A file has one name in both, and never changes.

    Each attempt of a task gives its files names of its own, so one that Ray has given up on can spoil nothing.
    """

    def __init__(self, folder: Location, scratch: Path) -> None:
        self.folder = folder
        self.scratch = scratch
        self._downloads = scratch / "shared"
        self._own = uuid.uuid4().hex[:12]
        self._in_folder: set[Path] = set()

    def name_of(self, path: str | Path) -> str:
        if Path(path).is_relative_to(self._downloads):
            return str(Path(path).relative_to(self._downloads))
        return f"{self._own}/{Path(path).relative_to(self.scratch)}"

    def path_of(self, name: str) -> Path:
        """Where `download` puts it."""
        return self._downloads / name

    def upload(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Returns each one's name, as `restore` takes them."""
        names = {path: self.name_of(path) for path in paths}
        _at_once(lambda path: (self.folder / names[path]).write(path), names.keys() - self._in_folder)
        self._in_folder.update(names)
        return names

    def download(self, names: Iterable[str]) -> None:
        self.restore({self.path_of(name): name for name in names})

    def restore(self, names: Mapping[Path, str]) -> None:
        """Puts each named file at its path."""

        def fetch(path: Path) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                (self.folder / names[path]).download(path)
            except FileNotFoundError:
                raise StorageError(
                    f"{self.folder / names[path]} was removed while the run needed it. Leave {self.folder.parent} "
                    "alone while a run is on the cluster, and run again: stored answers are kept."
                ) from None

        _at_once(fetch, names.keys() - self._in_folder)
        self._in_folder.update(names)


def _at_once(transfer: Callable[[T], None], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as pool:
        for done in [pool.submit(copy_context().run, transfer, item) for item in items]:
            done.result()
