"""What a plan would cost, told without the model."""

from dataclasses import dataclass, field
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowmill.engines.tokens import TokenCounter
from rowmill.plan.planner import Plan

_SHOWN = 5


@dataclass
class Estimate:
    """Of the requests that the store lacks."""

    prompt_tokens: int = 0
    longest: int = 0
    too_long: int = 0
    first_too_long: list[tuple[int, int]] = field(default_factory=list)
    """Row numbers, with their tokens."""


def estimate(plan: Plan, counter: TokenCounter, room: int | None) -> Estimate:
    """`room` is the most tokens that a prompt may have."""
    found = Estimate()
    lengths: dict[bytes, int] = {}
    missing = plan.missing_requests()
    while requests := list(islice(missing, 256)):
        counts = counter.count([request.prompt() for request in requests])
        for request, tokens in zip(requests, counts, strict=True):
            found.longest = max(found.longest, tokens)
            if room is None or tokens <= room:
                found.prompt_tokens += tokens
            else:
                found.too_long += 1
                if len(lengths) < 100_000:
                    lengths[request.key] = tokens
    for batch in pq.ParquetFile(plan.folder / "keys.parquet").iter_batches() if lengths else ():
        rows = batch.filter(pc.is_in(batch["key"], pa.array(list(lengths)))).to_pylist()
        found.first_too_long = sorted(found.first_too_long + [(r["row"], lengths[r["key"]]) for r in rows])[:_SHOWN]
    return found
