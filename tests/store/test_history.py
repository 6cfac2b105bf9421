"""Whatever happened to a store before, a run gives what a clean run gives, and pays for nothing that is in use."""

import random
import shutil
from collections import Counter
from contextlib import contextmanager
from datetime import datetime

import pytest

import rowmill
from rowmill import RowmillError
from rowmill._util.files import Location
from rowmill.pipeline.direct import run_stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from support.commands import invoke
from support.rows import write_rows
from support.server import error, prompt_of, saying

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


class Crash(BaseException):
    """Stands in for a kill: nothing in Rowmill handles it, and every later write or delete fails too."""


@contextmanager
def crashing(server, crashes, *, writes, requests):
    """Ends the block's run after so many writes and deletes, or requests, and counts how it ended in `crashes`."""
    left, last, usual = [writes], len(server.bodies) + requests, server.fault

    def dying(real):
        def operation(*args, **options):
            left[0] -= 1
            if left[0] < 0:
                raise Crash
            return real(*args, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "delete"):
            patch.setattr(Location, name, dying(getattr(Location, name)))
        patch.setattr(server, "fault", lambda body: error(401) if len(server.bodies) > last else usual and usual(body))
        try:
            yield
        except Crash:
            crashes["killed"] += 1
        except RowmillError as stop:
            assert "401" in str(stop)
            crashes["stopped"] += 1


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


@pytest.mark.parametrize("seed", range(4))
def test_after_edits_shuffles_new_chunk_sizes_and_crashes_a_run_equals_a_clean_one(run, server, seed):
    chance, crashes = random.Random(seed), Counter()
    rows = [{"text": f"text {number % 15}"} for number in range(20)]
    temperature = seed % 2
    for step in range(4):
        edit(rows, chance)
        write_rows(run.input, rows)
        sampling = {"temperature": temperature, "max_tokens": chance.choice([4, 9])}
        job = run.job(sampling=sampling, chunk_rows=chance.randint(1, 12), flush_every=chance.choice([1, 4, None]))
        # The first run cannot do with fewer than 9 requests, nor any with fewer than 3 writes.
        writes, requests = [(99, 8), (2, 99)][step] if step < 2 else (chance.randint(0, 12), chance.randint(0, 12))
        with crashing(server, crashes, writes=writes, requests=requests):
            rows_of(job)
        assert rows_of(job) == rows_of(run.job(sampling=sampling, store=run.folder / f"clean-{step}"))
    assert crashes["killed"] and crashes["stopped"]


class History:
    """Three jobs on one store, two of them with one prompt. The server ends each answer with the step that asked."""

    def __init__(self, run, server, chance):
        self.run, self.server, self.chance = run, server, chance
        self.store, self.step, self.crashes = run.folder / "store", 0, Counter()
        self.jobs = [["res.jsonl", "A"], ["res.parquet", "B"], ["{date}/res.jsonl", "A"]]
        self.rows = [{"text": f"text {number}"} for number in range(8)]
        self.retired_before = Counter()
        """For each prompt, the step of the last fresh run that had it."""
        self.published = {}
        """For each output, the step of each prompt's answer."""
        server.fault = lambda body: saying(f"{prompt_of(body)} @{self.step}")

    def move_store(self):
        self.store = shutil.move(self.store, self.run.folder.joinpath(*["moved"] * (self.step % 3), f"at-{self.step}"))

    def rename_output(self):
        job = self.chance.choice(self.jobs)
        job[0] = job[0].replace("res", f"res-{self.step}", 1)

    def prune(self):
        assert invoke("store", "prune", self.store, "--older-than", 0).exit_code == 0

    def run_a_job(self, *, fresh, limit, crash):
        chance, server = self.chance, self.server
        edit(self.rows, chance)
        write_rows(self.run.input, self.rows)
        output, word = chance.choice(self.jobs)
        job = self.run.job(output=self.run.folder / output, store=self.store, prompt=f"{word} {{{{ text }}}}")
        options = RunOptions(limit, fresh, when=datetime(2027, 1, chance.randint(1, 2)))
        prompts = [f"{word} {row['text']}" for row in self.rows[:limit] if row["text"]]
        in_use = {
            prompt
            for answers in self.published.values()
            for prompt, step in answers.items()
            if step >= self.retired_before[prompt]
        }

        server.forget()
        if crash:
            with crashing(server, self.crashes, **crash), open_run(job, options) as opened:
                run_stages(opened)
        with open_run(job, options) as opened:
            output, manifest = run_stages(opened)
            answers = [row["output"] for part in output.table.partitions() for row in part.records() if row["text"]]

        if fresh:
            self.retired_before.update({prompt: self.step - self.retired_before[prompt] for prompt in prompts})
        else:
            assert not in_use & set(server.prompts), "an answer in use was paid for again"
        assert [answer.rpartition(" @")[0] for answer in answers] == prompts
        steps = {prompt: int(answer.rpartition("@")[2]) for prompt, answer in zip(prompts, answers, strict=True)}
        assert all(step >= self.retired_before[prompt] for prompt, step in steps.items()), "a retired answer came back"
        assert crash or len(server.prompts) == len(set(server.prompts))
        self.published[manifest["output"]["path"]] = steps


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 5))])
def test_no_history_of_fresh_samples_pruning_moves_and_dates_serves_a_retired_answer_or_pays_twice(run, server, seed):
    chance = random.Random(seed)
    history = History(run, server, chance)
    for history.step in range(1, 17):
        crash = {"writes": chance.randint(0, 10), "requests": chance.randint(0, 10)} if chance.random() < 0.3 else None
        crash = {4: {"writes": 2, "requests": 99}, 8: {"writes": 99, "requests": 2}}.get(history.step, crash)
        fresh = history.step == 8 or chance.random() < 0.3
        history.run_a_job(fresh=fresh, limit=chance.choice([None, None, 5]), crash=crash)
        for event, likelihood in ((history.prune, 0.6), (history.move_store, 0.2), (history.rename_output, 0.2)):
            if chance.random() < likelihood:
                event()
    assert history.crashes["killed"] and history.crashes["stopped"]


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
    assert most_files <= 11
