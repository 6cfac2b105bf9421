"""A step takes a table and gives a table. A new kind is a file here and a line in the table."""

from rowmill._util.imports import load
from rowmill.steps.base import Step, TableStep
from rowmill.steps.model import ModelStep

__all__ = ["ModelStep", "Step", "TableStep", "table_step_class"]

TABLE_STEPS = {
    "compute": "rowmill.steps.compute:ComputeStep",
    "filter": "rowmill.steps.filter:FilterStep",
    "split": "rowmill.steps.split:SplitStep",
    "explode": "rowmill.steps.explode:ExplodeStep",
    "collect": "rowmill.steps.collect:CollectStep",
}


def table_step_class(kind: str) -> type[TableStep]:
    return load(TABLE_STEPS[kind])
