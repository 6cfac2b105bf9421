"""`fresh` asks this run's rows again, each time, and what it retired never comes back."""

import json
import shutil
from pathlib import Path

import pytest

import rowmill
from rowmill import Job, OutputRejected, RowmillError
from rowmill.engines import weights
from rowmill.pipeline import stages
from rowmill.pipeline.direct import run_stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from support.commands import invoke
from support.fake_vllm import FakeVllm
from support.rows import read_rows, reviews
from support.server import error, prompt_of, saying

SAMPLED = {"temperature": 1}
ECHOES = [f"echo review {number}" for number in range(20)]
TAGGED = Path(__file__).parent / "format-1"


def say(server, text):
    server.fault = lambda body: saying(text)


def stop_after(server, answers):
    server.fault = lambda body: error(401) if len(server.bodies) > answers else saying("new")


def test_fresh_gives_new_samples_unless_the_job_has_a_seed(run):
    for sampling, same in ((SAMPLED, False), (SAMPLED | {"seed": 7}, True)):
        run(sampling=sampling)
        before = run.answers
        assert run(sampling=sampling, fresh=True)["rows"]["inferred"] == 20
        assert (run.answers == before) == same


@pytest.mark.parametrize("mistake", [{"prompt": "{{ txet }}"}, "key"])
def test_a_fresh_run_that_gets_no_answer_retires_nothing(run, server, mistake):
    run()
    if mistake == "key":
        mistake, server.fault = {}, lambda body: error(401)
    with pytest.raises(RowmillError):
        run(fresh=True, **mistake)
    server.fault = None
    run()
    assert (server.bodies, run.answers) == ([], ECHOES)


def test_a_fresh_sample_retires_only_its_rows(run, server):
    run()
    say(server, "new")
    run(fresh=True, limit=3)
    run()
    assert (server.bodies, run.answers) == ([], ["new"] * 3 + ECHOES[3:])


def test_fresh_asks_again_after_a_fresh_trial(run, server):
    for limit in (3, 3, None, None):
        run(fresh=True, limit=limit)
        assert len(server.bodies) == (limit or 20)


def test_fresh_asks_again_after_a_rejected_output_and_a_plain_run_does_not(run, server):
    run()
    say(server, "")
    for _ in range(2):
        with pytest.raises(OutputRejected):
            run(fresh=True, checks={"output": ["no_empty_answers"]})
        assert len(server.bodies) == 20
    run()
    assert (server.bodies, run.answers) == ([], [""] * 20)


@pytest.mark.parametrize("flag_again", [True, False])
@pytest.mark.parametrize("output", ["out.jsonl", "renamed.jsonl"])
def test_a_stopped_fresh_run_is_resumed(run, server, flag_again, output):
    run()
    stop_after(server, 12)
    with pytest.raises(RowmillError):
        run(fresh=True, concurrency=1)
    paid = server.prompts[:12]
    say(server, "new")
    run(fresh=flag_again, output=run.folder / output)
    assert sorted(paid + server.prompts) == sorted(row["text"] for row in reviews(20))
    assert {row["output"] for row in read_rows(run.folder / output)} == {"new"}
    assert run(fresh=True)["rows"]["inferred"] == 20


def test_a_sample_does_not_finish_a_stopped_fresh_run(run, server):
    run()
    stop_after(server, 12)
    with pytest.raises(RowmillError):
        run(fresh=True, concurrency=1)
    say(server, "new")
    run(limit=15)
    asked = len(server.bodies)
    run(fresh=True)
    assert (asked + len(server.bodies), run.answers) == (8, ["new"] * 20)


def test_a_stopped_fresh_run_spares_a_later_one_only_the_rows_that_it_answered(run, server):
    run()
    stop_after(server, 2)
    with pytest.raises(RowmillError):
        run(fresh=True, limit=4, concurrency=1)
    server.fault = None
    run(reviews(20)[1:], fresh=True, output=run.folder / "other.jsonl", limit=2)
    run(reviews(20)[10:], fresh=True, output=run.folder / "other.jsonl")
    say(server, "new")
    run(reviews(20), fresh=True)
    assert (len(server.bodies), run.answers) == (19, ["new"] * 20)


def test_another_outputs_run_of_most_rows_finishes_a_stopped_fresh_run_only_for_itself(run, server):
    run()
    stop_after(server, 12)
    with pytest.raises(RowmillError):
        run(fresh=True, concurrency=1)
    paid, other = server.prompts[:12], run.folder / "other.jsonl"
    say(server, "new")
    run(reviews(15), output=other)
    paid += server.prompts
    saved = shutil.copytree(run.store, run.folder / "saved")
    assert run(fresh=True, output=other)["rows"]["inferred"] == 15
    shutil.rmtree(run.store), saved.rename(run.store)
    run(reviews(20), fresh=True)
    assert sorted(paid + server.prompts) == sorted(row["text"] for row in reviews(20))


def test_a_fresh_run_without_an_answer_retires_nothing_though_another_job_stores_some_meanwhile(run, server):
    run()
    other = run.job(prompt="Other: {{ text }}", output=run.folder / "other.jsonl")
    with pytest.raises(KeyboardInterrupt), open_run(run.job(), RunOptions(fresh=True)) as opened:
        stages.plan(stages.ingest(opened.input, [], None, opened.scratch), opened.steps[0])
        rowmill.run(other)
        raise KeyboardInterrupt
    assert run()["rows"]["reused"] == 20


def test_a_flow_runs_sample_its_full_run_and_its_retry_share_one_fresh(run, server):
    run()
    server.forget()
    for limit in (3, None, None):
        with open_run(run.job(), RunOptions(limit, fresh=True, run_id="one flow run")) as opened:
            run_stages(opened)
    assert sorted(server.prompts) == sorted(row["text"] for row in reviews(20))


def test_a_row_that_fails_in_a_fresh_run_does_not_fall_back_on_its_old_answer(run, server):
    run()
    server.fault = lambda body: error(400) if prompt_of(body) == "review 4" else saying("new")
    for fresh in (True, False):
        run(fresh=fresh, checks={"max_failed_fraction": 0.1})
        assert run.answers == ["new"] * 4 + [None] + ["new"] * 15
    assert server.prompts.count("review 4") == 1


def test_another_max_tokens_does_not_bring_a_retired_answer_back(run, server):
    run(sampling={"max_tokens": 9})
    run(sampling={"max_tokens": 1}, fresh=True)
    say(server, "new")
    run(sampling={"max_tokens": 9})
    assert run.answers == ["new"] * 20


def test_retired_answers_stay_retired_after_a_move_a_new_name_and_pruning(run, server, tmp_path_factory):
    run()
    say(server, "new")
    run(fresh=True)
    store = shutil.move(run.store, tmp_path_factory.mktemp("elsewhere") / "deeper" / "store")
    for removed in (20, 0):
        run(store=store, output=run.folder / "renamed.jsonl")
        assert (server.bodies, {row["output"] for row in read_rows(run.folder / "renamed.jsonl")}) == ([], {"new"})
        assert f"Removed {removed} answers" in invoke("store", "prune", store, "--older-than", 0).stdout
    assert not list(Path(store).glob("answers/*/fresh/*"))
    run(store=store)
    assert (server.bodies, run.answers) == ([], ["new"] * 20)


def test_check_counts_what_a_stopped_fresh_run_still_owes(run, server):
    run()
    stop_after(server, 12)
    with pytest.raises(RowmillError):
        run(fresh=True, concurrency=1)
    assert rowmill.check(run.job()).to_ask == 8


def test_retry_invalid_replaces_a_fresh_answer(run, server):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    fields = {"output_schema": schema, "sampling": SAMPLED, "checks": {"max_failed_fraction": 1}}
    say(server, "{}")
    run(fresh=True, **fields)
    say(server, '{"a": 1}')
    assert run(retry_invalid=True, **fields)["rows"]["inferred"] == 20
    assert run(**fields)["rows"]["reused"] == 20


def test_a_damaged_note_stops_the_run_instead_of_serving_retired_answers(run):
    run(), run(fresh=True)
    (note,) = run.store.glob("answers/*/fresh/*.parquet")
    note.write_bytes(b"PAR1")
    with pytest.raises(RowmillError, match=f"{note.name} is damaged"):
        run()


def test_only_a_whole_fresh_run_that_gets_an_answer_moves_the_pinned_commit(run, monkeypatch):
    fake = FakeVllm(run.folder / "vllm")
    for name, value in fake.env.items():
        monkeypatch.setenv(name, value)
    newest = {"commit": "old", "chat_template": True}
    monkeypatch.setattr(weights, "look_up", lambda *args, **kwargs: newest)
    fields = {"url": None, "engine": "vllm", "model": "someone/model"}
    run(**fields)
    newest = {"commit": "new", "chat_template": True}
    assert run(fresh=True, limit=2, **fields)["model"]["revision"] == "new"
    with pytest.raises(RowmillError, match="txet"):
        run(fresh=True, prompt="{{ txet }}", **fields)
    with monkeypatch.context() as patch, pytest.raises(RowmillError):
        patch.setenv("ROWMILL_VLLM", "/bin/false")
        run(fresh=True, **fields)
    manifest = run(**fields)
    assert (manifest["model"]["revision"], manifest["requests"]["asked"]) == ("old", 0)


@pytest.fixture
def tagged(tmp_path, server):
    """A job whose answers are under a tag, beside the retired ones that it had before."""
    folder = shutil.copytree(TAGGED, tmp_path / "copy")
    (tag,) = (folder / "store" / "tags").iterdir()
    hidden, times = tag.rename(folder / "hidden"), iter(range(10**18, 2 * 10**18, 1000))

    def run(fresh=False, **fields):
        server.forget()
        return rowmill.run(Job.from_file(folder / "sampled.yaml", url=server.url, **fields), fresh=fresh)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time_ns", lambda: next(times))
        run(output=folder / "before.jsonl")
    hidden.rename(tag)
    run.folder, run.tag = folder, tag
    return run


def test_an_output_with_a_tag_keeps_it_when_it_is_renamed_or_its_store_moves(tagged, server):
    store = shutil.move(tagged.folder / "store", tagged.folder / "deeper" / "store")
    for output in ("sampled.jsonl", "renamed.jsonl"):
        manifest = tagged(store=store, output=tagged.folder / output).manifest
        assert (server.bodies, manifest["store"]["tag"]) == ([], "6d80fba6dfac0be5")
        assert (tagged.folder / output).read_bytes() == (TAGGED / "sampled.jsonl").read_bytes()


def test_a_renamed_output_finds_its_tag_also_after_runs_with_another_prompt(tagged, server):
    renamed = tagged.folder / "renamed.jsonl"
    for _ in range(2):
        tagged(output=renamed, system="Be brief.")
    tagged(output=renamed)
    assert (server.bodies, renamed.read_bytes()) == ([], (TAGGED / "sampled.jsonl").read_bytes())


def test_fresh_resumes_an_unfinished_tag_and_then_asks_again(tagged, server):
    tagged.tag.write_text(json.dumps(json.loads(tagged.tag.read_text()) | {"published": False}))
    assert tagged(fresh=True).manifest["requests"]["asked"] == 0
    again = tagged(fresh=True)
    assert again.manifest["rows"]["reused"] == 0
    assert (tagged().to_list(), server.bodies) == (again.to_list(), [])
