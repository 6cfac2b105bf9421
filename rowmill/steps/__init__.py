"""A step takes a table and gives a table. A job is one model step."""

from rowmill.steps.model import ModelStep

__all__ = ["ModelStep"]
