"""Mode rerank against a server, whose score here is the document's length."""

import json

import pytest
from aiohttp import web

import rowmill
from support.fake_vllm import FakeVllm
from support.rows import read_rows
from support.server import error

FIELDS = {"mode": "rerank", "query": "{{ question }}", "checks": {"max_failed_fraction": 1}}
ROWS = [{"question": "why", "text": "because"}, {"question": "how", "text": "so"}]


def scoring(body):
    result = {"index": 0, "relevance_score": len(body["documents"][0])}
    return web.json_response({"results": [result], "usage": {"total_tokens": 5}})


@pytest.fixture(autouse=True)
def scores(server):
    server.fault = scoring


@pytest.mark.parametrize(("ending", "path"), [("", "/v1"), ("/v2", "/v2"), ("/rerank", ""), ("/v1/rerank", "/v1")])
def test_a_server_gets_one_pair_a_request(run, ending, path):
    run(ROWS[:1], url=run.server.url.removesuffix("/v1") + ending, payload_log="both", **FIELDS)
    assert run.server.bodies == [{"model": "m", "query": "why", "documents": ["because"]}]
    assert run.server.paths == [f"{path}/rerank"]
    assert (run.answers, run.rows[0]["output_prompt_tokens"]) == ([7.0], 5)
    [line] = read_rows(next(run.folder.glob("*.payloads/*")))
    assert (line["request"], line["response"]["output"]) == ({"query": "why", "text": "because"}, 7)


def test_only_a_changed_pair_or_truncate_asks_again(run):
    run(ROWS, **FIELDS)
    run([*ROWS, {"question": "so", "text": "how"}, ROWS[0]], **FIELDS | {"prompt": None, "input_column": "text"})
    assert ([body["query"] for body in run.server.bodies], run.answers) == (["so"], [7, 2, 3, 7])
    run(ROWS, truncate=True, **FIELDS)
    assert [body["truncate_prompt_tokens"] for body in run.server.bodies] == [-1, -1]


def test_a_row_that_lacks_either_side_is_empty(run):
    manifest = run([{"question": " ", "text": "a"}, {"question": "a", "text": None}, *ROWS], **FIELDS)
    assert (run.answers, manifest["rows"]["empty"]) == ([None, None, 7, 2], 2)


def test_either_side_may_be_the_same_for_all_rows(run):
    run(ROWS, **FIELDS | {"query": '{{ "question" }}'})
    assert (run.server.bodies[0]["query"], run.answers) == ("question", [7, 2])
    run(ROWS, prompt="fixed", **FIELDS)
    assert run.answers == [5, 5]


@pytest.mark.parametrize("results", [[], [{"relevance_score": None}], [{"relevance_score": "1"}]])
def test_a_reply_without_a_number_is_not_a_score(run, quick_retries, results):
    run.server.fault = lambda body: web.json_response({"results": results}) if body["query"] == "how" else scoring(body)
    run(ROWS, max_attempts=2, **FIELDS)
    assert run.answers == [7, None] and run.rows[1]["output_error"].startswith("bad reply")


def test_a_refused_pair_fails_alone(run):
    run.server.fault = lambda body: error(400, "moderated") if body["query"] == "how" else scoring(body)
    run(ROWS, **FIELDS)
    assert [row["output_error"] for row in run.rows] == [None, "HTTP 400: moderated"]


def test_steps_score_a_list_of_candidates_and_keep_the_best(run):
    steps = [
        {"name": "candidate", "explode": "found"},
        {"name": "score", "mode": "rerank", "query": "{{ question }}", "input_column": "candidate"},
        {"collect": "candidate"},
        {"name": "best", "compute": "candidate[list_position(score, list_max(score))]"},
    ]
    run([{"question": "q", "found": ["a", "ccc", "bb"]}], prompt=None, steps=steps)
    assert (run.rows[0]["score"], run.rows[0]["best"]) == ([1, 3, 2], "ccc")


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("BertModel", "has no head"), ("Qwen3ForSequenceClassification", r"Set engine_options\.chat_template")],
)
def test_vllm_is_not_started_for_a_model_that_it_would_score_otherwise(run, monkeypatch, architecture, message):
    vllm, model = FakeVllm(run.folder / "vllm"), run.folder / "model"
    monkeypatch.setenv("ROWMILL_VLLM", vllm.env["ROWMILL_VLLM"])
    model.mkdir()
    (model / "config.json").write_text(json.dumps({"architectures": [architecture], "num_labels": 1}))
    (model / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(rowmill.BadJob, match=message):
        run(ROWS, url=None, engine="vllm", model=model, **FIELDS)
    assert vllm.starts == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"query": None}, "Set query to a template"),
        ({"query": "{{ questoin }}"}, "the query uses {{ questoin }}.*Did you mean question"),
        ({"query": "{{ question"}, "query, line 1"),
        ({"query": "a", "prompt": "b"}, "query and prompt use no column"),
        ({"query": "question"}, "query: it names the column question.*Write {{ question }}"),
        ({"prompt": "Passage: {Text}"}, "prompt: it uses no column.*Write {{ text }} instead of {Text}"),
        ({"mode": "generate"}, "query has no effect in mode generate"),
        ({"prompt": None, "steps": [{"name": "a"}]}, "query has no effect beside steps"),
        ({"batch": True}, "Batch APIs do not take mode rerank"),
        ({"engine": "anthropic"}, "anthropic has no mode rerank"),
        ({"engine": "kserve"}, "kserve has no mode rerank"),
    ],
)
def test_what_cannot_work_is_refused_by_name(run, fields, message):
    with pytest.raises((ValueError, rowmill.RowmillError), match=message):
        run(ROWS, **FIELDS | fields)
