"""What a job needs for `max_cost` to hold."""

from typing import TYPE_CHECKING

from rowmill.job.cascade import cheap_job
from rowmill.job.steps import steps_of
from rowmill.job.table_steps import TableStepFields

if TYPE_CHECKING:
    from rowmill.job.job import Job


def refuse_unknown_costs(job: "Job") -> None:
    """A model that runs here is free unless it has prices. Raises ValueError."""
    is_priced = False
    for name, step, _ in steps_of(job):
        if isinstance(step, TableStepFields):
            continue
        for prefix, model in (("", step), ("cascade.", cheap_job(step))):
            if model and (model.urls or model.input_price or model.output_price):
                is_priced = True
                if problem := _problem(model, prefix):
                    raise ValueError(f"{f'step {name}: ' if name else ''}max_cost {problem}")
    if not is_priced:
        raise ValueError("max_cost has no effect without prices. Set input_price and output_price, or remove it.")


def _problem(model: "Job", prefix: str) -> str | None:
    from rowmill.job.split import engine_settings  # That module imports the job, which imports this one.

    if model.mode in ("raw", "predict", "transcribe"):
        return f"cannot tell what a request may cost in mode {model.mode}. Remove it."
    needed = ("input_price", "output_price") if model.mode == "generate" else ("input_price",)
    if lacking := [prefix + name for name in needed if getattr(model, name) is None]:
        return f"needs {' and '.join(lacking)}. Give the price of a million tokens, or 0 for a server of your own."
    if model.mode == "generate" and not engine_settings(model).most_completion_tokens:
        return "cannot tell what a request may cost while max_tokens is null. Set sampling.max_tokens."
    if model.cluster.address and (model.input_price or model.output_price):
        return "is not shared by a cluster's replicas. Remove one of the two."
    return None
