"""A cheap model labels the rows that it is sure of, and the main model the rest. docs/labels.md has the method."""

from rowmill.steps.cascade.step import CascadeStep

__all__ = ["CascadeStep"]
