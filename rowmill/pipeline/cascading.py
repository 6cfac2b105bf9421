"""The order of a cascade's stages, the same for the flow, a direct run and a run that only looks."""

from collections.abc import Callable
from typing import Protocol

from rowmill.data import Table
from rowmill.plan import Plan
from rowmill.steps import ModelStep
from rowmill.steps.cascade import CascadeStep


class Stages(Protocol):
    """The module `stages`, or `tasks`."""

    def plan(self, table: Table, step: ModelStep) -> Plan: ...

    def sample(self, step: CascadeStep) -> Plan: ...

    def calibrate(self, step: CascadeStep) -> Plan: ...


def run_cascade(stages: Stages, infer: Callable[[Plan, ModelStep], None], table: Table, step: CascadeStep) -> Plan:
    """Returns the plan to merge."""
    # The cheap model plans first, so that a fresh run which is stopped in its turn still owes the main model's.
    cheap_plan = stages.plan(table, step.cheap)
    plan = stages.plan(table, step)
    if samples := step.begin(table, cheap_plan, plan):
        infer(cheap_plan, step.cheap)
        for _ in range(samples):
            infer(stages.sample(step), step)
        infer(stages.calibrate(step), step)
    else:
        infer(plan, step)
    return plan
