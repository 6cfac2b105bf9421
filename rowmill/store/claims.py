"""The keys that each output uses, so that pruning can tell live answers from dead ones."""

from pathlib import Path

from rowmill.store.shelf import Shelf
from rowmill.store.store import Store, digest_of


def claim(shelf: Shelf, output: str, plan_digest: str, keys: Path) -> None:
    """Made before asking, so that an unfinished run's answers are protected too. `keys` is Parquet, with `key`."""
    (shelf.folder / "claims" / _name(output, plan_digest)).write(keys)


def release_older(store: Store, output: str, plan_digest: str) -> None:
    """Once an output is published, its earlier versions need their answers no longer."""
    for shelf in store.shelves():
        for name in (shelf.folder / "claims").list():
            if name.startswith(_owner(output)) and name != _name(output, plan_digest):
                (shelf.folder / "claims" / name).delete()


def _owner(output: str) -> str:
    return digest_of(output)[:16]


def _name(output: str, plan_digest: str) -> str:
    return f"{_owner(output)}-{plan_digest[:16]}.parquet"
