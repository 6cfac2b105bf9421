"""Answers kept between runs. docs/store.md describes the format."""

from rowmill.store.index import Index
from rowmill.store.shelf import Shelf
from rowmill.store.store import Store

__all__ = ["Index", "Shelf", "Store"]
