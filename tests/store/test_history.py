"""Whatever happened to a store before, a run gives what a clean run gives."""

import random
from collections import Counter
from contextlib import suppress

import pytest

import rowmill
from rowmill import RowmillError
from rowmill._util.files import Location
from support.rows import write_rows
from support.server import error


class Crash(BaseException):
    """Stands in for a kill: nothing in Rowmill handles it, and every later write or delete fails too."""


def crash_storage_after(patch, operations):
    left = [operations]

    def dying(real):
        def operation(*args):
            left[0] -= 1
            if left[0] < 0:
                raise Crash
            return real(*args)

        return operation

    for name in ("write", "delete"):
        patch.setattr(Location, name, dying(getattr(Location, name)))


def rows_of(job):
    return rowmill.run(job, progress=False).to_list()


def edit(rows, chance):
    for _ in range(chance.randint(0, 4)):
        rows.insert(
            chance.randint(0, len(rows)), {"text": f"text {chance.randint(0, 40)}" + " on" * chance.randint(0, 3)}
        )
    if chance.random() < 0.5:
        rows[chance.randrange(len(rows))] = {"text": chance.choice(["", f"edit {chance.random()}"])}
    if chance.random() < 0.3:
        del rows[chance.randrange(len(rows))]
    if chance.random() < 0.5:
        chance.shuffle(rows)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("seed", range(6))
def test_after_edits_shuffles_new_chunk_sizes_and_crashes_a_run_equals_a_clean_one(run, server, seed):
    chance = random.Random(seed)
    rows = [{"text": f"text {number % 15}"} for number in range(20)]
    temperature = seed % 2
    for step in range(4):
        edit(rows, chance)
        write_rows(run.input, rows)
        sampling = {"temperature": temperature, "max_tokens": chance.choice([4, 9])}
        job = run.job(sampling=sampling, chunk_rows=chance.randint(1, 12), flush_every=chance.choice([1, 4, None]))
        with pytest.MonkeyPatch.context() as patch, suppress(Crash, RowmillError):
            crash_storage_after(patch, chance.randint(0, 25))
            last = len(server.bodies) + chance.randint(0, 25)
            server.fault = lambda body, last=last: error(401) if len(server.bodies) > last else None
            rows_of(job)
        server.fault = None
        assert rows_of(job) == rows_of(run.job(sampling=sampling, store=run.folder / f"clean-{step}"))


@pytest.mark.parametrize("nights", [15, pytest.param(70, marks=pytest.mark.slow)])
def test_nightly_changes_leave_few_files_and_pay_for_each_row_once(run, server, nights):
    """The files are compacted every seventh night. benchmarks/year.py goes on for a year."""
    chance = random.Random(0)
    rows = [{"text": f"row {number}"} for number in range(200)]
    most_files = 0
    for night in range(nights):
        rows[chance.randrange(len(rows))] = {"text": f"edited on night {night}"}
        rows.append({"text": f"added on night {night}"})
        write_rows(run.input, rows)
        merged = rows_of(run.job())
        most_files = max(most_files, sum(path.is_file() for path in run.store.rglob("*")))
    assert [row["output"] for row in merged] == [f"echo {row['text']}" for row in rows]
    assert set(Counter(server.prompts).values()) == {1}
    assert most_files <= 10
