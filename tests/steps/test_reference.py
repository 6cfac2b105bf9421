"""Random lists of steps, beside a plain reference that holds every row in memory."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowmill
from support.reference import random_job
from support.rows import write_rows
from support.server import error, prompt_of


def check_random_steps(seed, server, folder, monkeypatch):
    chance = random.Random(seed)
    records, reference = random_job(chance)

    # Partitions of a few rows, so that parts and their parents lie across several.
    for module in ("data.readers.base", "data.taken", "steps.collect"):
        monkeypatch.setattr(f"rowmill.{module}.BATCH_ROWS", chance.choice([7, 16]))
    source = write_rows(folder / "in.jsonl", records)
    if seed % 2:
        pq.write_table(pa.Table.from_pylist(records), source := folder / "in.parquet")
    server.fault = lambda body: error(400, "unfit") if prompt_of(body).endswith("bad") else None
    job = {"input": source, "output": folder / "out.parquet", "url": server.url, "checks": {"max_failed_fraction": 1}}
    result = rowmill.run(steps=reference.steps, progress=False, **job)

    published = pq.read_table(folder / "out.parquet").to_pylist()
    assert published == result.to_list()
    assert len(published) == len(reference.rows), reference.steps
    for got, expected in zip(published, reference.rows, strict=True):
        assert {name: got[name] for name in expected.values} == expected.values, reference.steps
        errors = {name: got.get(f"{name}_error") or "empty" for name in expected.values}
        assert {name for name in errors if not errors[name].startswith("empty")} == set(expected.failed), (
            reference.steps
        )
        for name, step in expected.failed.items():
            assert step == name or errors[name].startswith(f"step {step} failed"), reference.steps
        assert bool(got["row_error"]) == bool(expected.failed or expected.blocked)
    assert set(server.prompts) == reference.prompts
    answered = [prompt for prompt in server.prompts if not prompt.endswith("bad")]
    assert len(answered) == len(set(answered))


@pytest.mark.parametrize("seed", [*range(12), 229])
def test_random_steps_give_what_a_plain_reference_does(seed, server, tmp_path, monkeypatch):
    check_random_steps(seed, server, tmp_path, monkeypatch)
