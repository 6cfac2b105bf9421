"""From rows to the distinct requests that the store lacks, in chunks."""

from rowmill.plan.chunk import Chunk
from rowmill.plan.planner import Plan, make_plan

__all__ = ["Chunk", "Plan", "make_plan"]
