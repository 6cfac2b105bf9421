"""Sends a plan's requests to an engine and their answers to the store."""

from rowmill.executors.online.executor import Runner
from rowmill.executors.progress import Progress, watching

__all__ = ["Progress", "Runner", "watching"]
