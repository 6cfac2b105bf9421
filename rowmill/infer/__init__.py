"""Sends a plan's requests to an engine and their answers to the store."""

from rowmill.infer.progress import Progress, watching
from rowmill.infer.runner import Runner

__all__ = ["Progress", "Runner", "watching"]
