"""Answers kept between runs. docs/store.md describes the format."""

from rowmill.store.answers import Answer
from rowmill.store.failures import FailureLog
from rowmill.store.index import Index
from rowmill.store.model_cache import ModelCache
from rowmill.store.store import Store

__all__ = ["Answer", "FailureLog", "Index", "ModelCache", "Store"]
