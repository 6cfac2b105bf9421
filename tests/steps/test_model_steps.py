"""What each model step asks, and what an edit, `fresh` or a stop costs."""

import pytest
from pydantic import BaseModel

import rowmill
import rowmill.engines.vllm.engine
from rowmill import RowmillError
from support.commands import invoke
from support.fake_vllm import FakeVllm
from support.rows import read_rows
from support.server import FakeServer, error, prompt_of, saying
from support.slotted_vllm import model_folder

ASK = {"name": "answer", "prompt": "{{ text }}"}
JUDGE = {"name": "judge", "prompt": "Judge {{ answer }}"}


def test_a_step_reads_the_answers_of_the_one_before(steps, server):
    rows = steps(["a", "b", "a"], ASK, JUDGE)
    assert [row["judge"] for row in rows] == ["echo Judge echo a", "echo Judge echo b", "echo Judge echo a"]
    assert sorted(server.prompts) == ["Judge echo a", "Judge echo b", "a", "b"]
    assert [(step["inferred"], step["cached"]) for step in steps.manifest["steps"]] == [(2, 1), (2, 1)]
    assert steps.manifest["requests"] == {"distinct": 4, "asked": 4, "retries": 0}


def test_an_edit_costs_what_it_changes(steps, server):
    server.fault = lambda body: saying(prompt_of(body).removeprefix("Please "))
    steps(["a", "b"], ASK, JUDGE)
    steps(None, ASK, JUDGE | {"prompt": "Rate {{ answer }}"})
    assert sorted(server.prompts) == ["Rate a", "Rate b"]
    steps(None, ASK | {"prompt": "Please {{ text }}"}, JUDGE)
    assert sorted(server.prompts) == ["Please a", "Please b"]
    steps(None, ASK | {"name": "reply"}, {"filter": "true"}, {"name": "j", "prompt": "Judge {{ reply }}"})
    assert server.prompts == []


def test_a_job_that_becomes_a_step_keeps_its_answers_and_so_does_a_sample(run, steps, server):
    run([{"text": "a"}, {"text": "b"}])
    steps(None, ASK, JUDGE, limit=1)
    assert server.prompts == ["Judge echo a"]
    steps(None, ASK, JUDGE)
    assert server.prompts == ["Judge echo b"]


def test_a_row_for_which_when_does_not_hold_is_skipped_and_not_failed(steps, server):
    rows = steps([{"text": "a", "n": 1}, {"text": "b", "n": 2}, {"text": "c", "n": None}], ASK | {"when": "n > 1"})
    assert server.prompts == ["b"]
    assert [(row["answer"], row["answer_finish_reason"]) for row in rows[:2]] == [(None, "skipped"), ("echo b", "stop")]
    assert [(row["answer_error"], row["row_error"]) for row in rows] == [(None, None)] * 3
    assert (steps.counts["answer"]["skipped"], steps.manifest["rows"]["failed"]) == (2, 0)
    steps(None, ASK | {"when": "n > 5"}, JUDGE, fresh=True)
    assert server.prompts == []


def test_a_step_inherits_what_suits_it(steps, server):
    top = {"system": "Be brief.", "sampling": {"temperature": 0.5, "n": 2, "max_tokens": 9}, "revision": "v1"}
    greedy = JUDGE | {"prompt": "Judge {{ text }}", "model": "other", "system": None, "sampling": {"temperature": 0}}
    steps(["a"], ASK | {"sampling": {"max_tokens": 7}}, greedy, **top)
    first, second = server.bodies
    assert (first["model"], first["n"], first["max_tokens"], len(first["messages"])) == ("m", 2, 7, 2)
    assert (second["model"], second["temperature"], second["max_tokens"], len(second["messages"])) == ("other", 0, 9, 1)
    assert [step["model"]["revision"] for step in steps.manifest["steps"]] == ["v1", None]


def test_a_servers_key_does_not_go_to_another_steps_server_nor_into_the_manifest(run, steps, server, monkeypatch):
    monkeypatch.setenv("FIRST_KEY", "the-first-key")
    other = FakeServer()
    try:
        steps(["a"], ASK, JUDGE | {"url": f"{other.url}?api_key=the-second-key"}, api_key_env="FIRST_KEY")
    finally:
        other.close()
    assert (server.headers[0]["Authorization"], other.headers[0].get("Authorization")) == ("Bearer the-first-key", None)
    assert not any(b"the-second-key" in file.read_bytes() for file in run.folder.glob("out.*"))


def test_python_callers_may_put_functions_and_classes_into_steps(server, tmp_path):
    class Verdict(BaseModel):
        score: int

    server.fault = lambda body: saying('{"score": 4}') if "response_format" in body else None
    written = [ASK | {"prompt": lambda row: row["text"].upper()}, JUDGE | {"output_schema": Verdict}]
    job = rowmill.Job(input=[{"text": "a"}], url=server.url, store=tmp_path, steps=written)
    result = rowmill.run(job, select=["answer", "judge"], progress=False)
    assert result.to_list() == [{"answer": "echo A", "judge": {"score": 4}}]
    assert result.manifest["job"]["steps"][0]["prompt"] == "<function lambda>"


def test_fresh_asks_every_step_again_once(steps, server):
    again = {"name": "again", "prompt": "{{ text }}"}
    steps(["a"], ASK, JUDGE, again)
    steps(None, ASK, JUDGE, again, fresh=True)
    assert server.prompts == ["a", "Judge echo a"]
    steps(None, ASK, JUDGE, again)
    assert server.prompts == []


@pytest.mark.parametrize("with_flag", [False, True])
@pytest.mark.parametrize("stopped_at", ["b", "Judge echo a", "Judge echo b"])
def test_a_stopped_fresh_run_is_finished_in_all_of_its_steps(steps, server, stopped_at, with_flag):
    everything = ["a", "b", "Judge echo a", "Judge echo b"]
    steps(["a", "b"], ASK, JUDGE)
    answered = []
    server.fault = lambda body: error(401) if prompt_of(body) == stopped_at else answered.append(prompt_of(body))
    with pytest.raises(RowmillError):
        steps(None, ASK, JUDGE, fresh=True, concurrency=1)
    server.fault = None
    steps(None, ASK, JUDGE, fresh=with_flag)
    # A fresh run that got no answer at all has retired nothing.
    assert sorted(answered + server.prompts) == (sorted(everything) if answered or with_flag else [])
    steps(None, ASK, JUDGE)
    assert server.prompts == []


def test_prune_keeps_every_steps_answers_and_drops_those_of_a_step_that_is_gone(run, steps, server):
    steps(["a"], ASK, JUDGE, {"name": "gone", "prompt": "Gone {{ text }}"})
    steps(None, ASK, JUDGE)
    assert invoke("store", "prune", run.store, "--older-than", "0").exit_code == 0
    steps(None, ASK, JUDGE, {"name": "gone", "prompt": "Gone {{ text }}"})
    assert server.prompts == ["Gone a"]


def test_the_payload_log_names_each_requests_step(run, steps):
    steps(["a"], ASK, JUDGE, payload_log="requests")
    lines = [line for file in run.folder.glob("*.payloads/*") for line in read_rows(file)]
    assert sorted(line["step"] for line in lines) == ["answer", "judge"]


def test_a_formatter_gets_the_last_model_steps_answer(steps):
    formatter = lambda row, answer: {"pair": [row["answer"], answer["output"]]}  # noqa: E731
    assert steps(["a"], ASK, JUDGE, formatter=formatter) == [{"pair": ["echo a", "echo Judge echo a"]}]


def test_models_take_turns_and_a_stored_step_starts_none(run, steps, monkeypatch):
    vllm, alive = FakeVllm(run.folder / "vllm"), []
    monkeypatch.setenv("ROWMILL_VLLM", vllm.env["ROWMILL_VLLM"])
    small, large = (str(model_folder(run.folder / name)) for name in ("small", "large"))
    (run.folder / "large" / "weights").write_text("other")
    written = [
        ASK,
        {"name": "size", "compute": "len(answer)"},
        JUDGE | {"sampling": {"temperature": 1}, "output_schema": {"type": "object"}},
        {"name": "second", "model": large, "prompt": "Second {{ text }}"},
        {"name": "last", "prompt": "Last {{ text }}"},
    ]
    real_start = rowmill.engines.vllm.engine.VllmServer.__init__
    monkeypatch.setattr(
        "rowmill.engines.vllm.engine.VllmServer.__init__",
        lambda *args: (alive.append(vllm.living()), real_start(*args))[1],
    )

    def models_started(*written):
        before = len(vllm.starts)
        steps(["a"], *written, url=None, engine="vllm", model=small)
        return [start["argv"][1] for start in vllm.starts[before:]]

    assert models_started(*written) == [small, large, small]
    assert [step["loaded_model"] for step in steps.manifest["steps"]] == [True, False, False, True, True]
    # The other model's step is stored, so the first model need not leave.
    written[0], written[4] = ASK | {"prompt": "New {{ text }}"}, written[4] | {"prompt": "End {{ text }}"}
    assert models_started(*written) == [small]
    assert models_started(*written) == []
    assert (alive, vllm.living()) == ([[]] * 4, [])

    with pytest.raises(RowmillError, match=r"metrics\.n"):
        steps(["b"], ASK, JUDGE, url=None, engine="vllm", model=small, metrics={"n": "max(text::int)"})
    assert vllm.living() == []
