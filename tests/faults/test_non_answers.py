"""A reply with status 200 is not always an answer."""

import json

import pytest
from aiohttp import web

from rowmill import RowmillError
from support.rows import reviews
from support.server import prompt_of

pytestmark = pytest.mark.usefixtures("quick_retries")

LENIENT = {"max_failed_fraction": 1}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hmm"}]}


def choice(reason, **message):
    return {"finish_reason": reason, "message": {"role": "assistant", **message}}


def reply(*choices, tokens=3):
    return {"choices": list(choices), "usage": {"prompt_tokens": 5, "completion_tokens": tokens}}


def kinds_of_error(run):
    return [(row["output_error"] or "").split(":")[0] for row in run.rows]


NON_ANSWERS = {
    "filtered and empty": (reply(choice("content_filter", content="")), "filtered: "),
    "filtered half way": (reply(choice("content_filter", content="The first step is")), "filtered: "),
    "filtered with no content key": (reply(choice("content_filter")), "filtered: "),
    "filtered with no message": (reply({"finish_reason": "content_filter"}), "filtered: "),
    "a filtered completion": (reply({"finish_reason": "content_filter", "text": "The"}), "filtered: "),
    "aborted": (reply(choice("aborted", content="The")), "unfinished: "),
    "out of resources": (reply(choice("insufficient_system_resource", content="The")), "unfinished: "),
    "not ended": (reply(choice(None, content="The")), "unfinished: "),
    "declined": (reply(choice("stop", content="", refusal="I cannot")), "refused: "),
    "null beside reasoning": (reply(choice("stop", content=None, reasoning_content="4")), "only reasoning: "),
    "blank beside reasoning": (reply(choice("stop", content="\n\n", reasoning="Four.")), "only reasoning: "),
    "only a thinking part": (reply(choice("stop", content=[THOUGHT])), "only reasoning: "),
    "hidden reasoning": (reply(choice("stop", content=""), tokens=200), "no answer: "),
    "cut off while reasoning": (reply(choice("length", reasoning="hmm")), "cut off: "),
    "cut off in hidden reasoning": (reply(choice("length", content=""), tokens=256), "cut off: "),
    "blank and cut off": (reply(choice("length", content="\n\n"), tokens=256), "cut off: "),
    "blank after hidden reasoning": (reply(choice("stop", content="\n\n"), tokens=200), "no answer: "),
}
ANSWERS = {
    "a token of white space": (reply(choice("length", content="\n"), tokens=1), "\n"),
    "in parts": (reply(choice("stop", content=[THOUGHT, {"type": "text", "text": "4"}])), "4"),
    "after reasoning": (reply(choice("stop", content="4", reasoning="hmm")), "4"),
    "cut off in the text": (reply(choice("length", content="Fo")), "Fo"),
    "another word for stop": (reply(choice("EOS_TOKEN", content="4")), "4"),
    "a server with no finish reasons": (reply({"message": {"content": "4"}}), "4"),
    "nothing to say": (reply(choice("stop", content=""), tokens=1), ""),
}


@pytest.fixture
def ask(run, server):
    """Runs a job with a row for each reply."""

    def ask(replies, mode="generate", body=None, **fields):
        server.fault = lambda body: web.json_response(replies[prompt_of(body)]) if prompt_of(body) in replies else None
        if mode == "raw":
            rows = [{"messages": [{"role": "user", "content": name}], **(body or {})} for name in replies]
            return run(rows, mode="raw", prompt=None, checks=LENIENT, **fields)
        return run([{"text": name} for name in replies], checks=LENIENT, **fields)

    return ask


@pytest.mark.parametrize("mode", ["generate", "raw"])
def test_a_reply_that_is_no_answer_fails_its_row_and_only_the_next_run_asks_again(ask, run, server, mode):
    cases = NON_ANSWERS | ANSWERS
    for asked in (cases, NON_ANSWERS):
        manifest = ask({name: body for name, (body, _) in cases.items()}, mode)
        assert sorted(server.prompts) == sorted(asked)
        for row, (name, (body, expected)) in zip(run.rows, cases.items(), strict=True):
            if name in NON_ANSWERS:
                assert (row["output"], (row["output_error"] or "")[: len(expected)]) == (None, expected), name
            else:
                assert (row["output"], row["output_error"]) == (body if mode == "raw" else expected, None), name
    assert manifest["rows"]["failed"] == len(NON_ANSWERS)


@pytest.mark.parametrize("sampling", [{}, {"n": 2, "temperature": 1}])
def test_non_answers_that_the_first_release_stored_are_asked_again(ask, run, server, monkeypatch, sampling):
    def for_each_sample(body):
        return reply(*body["choices"] * sampling.get("n", 1), tokens=body["usage"]["completion_tokens"])

    names = ["filtered and empty", "filtered half way", "aborted", "hidden reasoning", "cut off while reasoning"]
    stored = {name: NON_ANSWERS[name][0] for name in names} | {"call": reply(choice("tool_calls", content=""))}
    replies = stored | {name: body for name, (body, _) in ANSWERS.items()}
    with monkeypatch.context() as patch:
        patch.setattr("rowmill.executors.online.sender.why_no_answer", lambda *_: None)
        patch.setattr("rowmill.store.answers._REST_OF_A_SAMPLE", ())
        patch.setattr("rowmill.store.index._ENDED_WELL", "true")
        patch.setattr("rowmill.store.index._NOT_BLANK", "true")
        ask({name: for_each_sample(body) for name, body in replies.items()}, sampling=sampling)
    assert set(kinds_of_error(run)) == {""}
    server.fault = None
    for asked in (stored, []):
        manifest = run(sampling=sampling)
        assert (sorted(server.prompts), manifest["rows"]["failed"]) == (sorted(asked), 0)


def test_a_raw_reply_in_an_unknown_form_is_judged_by_its_finish_reason(ask, run):
    ask({reason: reply({"finish_reason": reason, "message": 7}) for reason in ("stop", "odd")}, "raw")
    assert kinds_of_error(run) == ["", "unfinished"]


@pytest.mark.parametrize("mode", ["generate", "raw"])
def test_one_bad_sample_spoils_the_reply(ask, run, mode):
    cut = choice("length", content="Fo")
    replies = {
        "filtered": reply(cut, choice("content_filter", content="The")),
        "one for all": reply(choice("content_filter")),
        "thinking": reply(cut, choice("length", reasoning="hmm")),
        "aborted": reply(cut, choice("abort", content="The")),
        "fine": reply(cut, choice("stop", content=""), tokens=100),
    }
    ask(replies, mode, **{"sampling": {"n": 2, "temperature": 1}} if mode == "generate" else {})
    assert kinds_of_error(run) == ["filtered", "filtered", "cut off", "aborted", ""]


def test_a_model_that_spends_max_tokens_on_reasoning_stops_the_run_at_the_first_requests(run, server):
    server.fault = lambda body: web.json_response(reply(choice("length", content=None, reasoning="hmm")))
    with pytest.raises(RowmillError, match=r"first 8 requests failed.*still reasoning at sampling.max_tokens \(256\)"):
        run(reviews(500))
    assert (len(server.bodies), run.output.exists()) == (8, False)


def test_a_tool_call_without_text_is_an_answer_only_where_it_is_kept(ask, run):
    replies = {"call": reply(choice("tool_calls", content="", tool_calls=[CALL]), tokens=30)}
    ask(replies)
    assert "To get its calls, set tools" in run.rows[0]["output_error"]
    ask(replies, "raw")
    assert run.answers == [replies["call"]]


def test_a_job_that_wants_tokens_or_scores_and_not_text_gets_them(ask, run, server):
    replies = {"special tokens": reply({"finish_reason": "length", "text": ""}, tokens=256)}
    for asked in (1, 0):
        ask(replies, sampling={"ignore_eos": True})
        assert (run.answers, len(server.bodies)) == ([""], asked)
    ask(replies, "raw", {"ignore_eos": True})
    assert run.answers == list(replies.values())
    replies = {"scores": reply({"finish_reason": "length", "text": "", "prompt_logprobs": [None, {"5": -1.0}]})}
    ask(replies, "raw")
    assert run.answers == list(replies.values())


def test_raw_replies_of_the_responses_and_messages_routes_are_judged_too(ask, run):
    def response(status, reason, *kinds):
        details = reason and {"reason": reason}
        output = [{"type": kind} for kind in kinds]
        return {"object": "response", "status": status, "incomplete_details": details, "output": output}

    def message(reason, *kinds):
        return {"type": "message", "stop_reason": reason, "content": [{"type": kind} for kind in kinds]}

    cases = [
        (response("completed", None, "reasoning", "message"), ""),
        (response("incomplete", "max_output_tokens", "message"), ""),
        (response("incomplete", "max_output_tokens", "reasoning"), "cut off"),
        (response("incomplete", "content_filter", "message"), "filtered"),
        (message("tool_use", "thinking", "tool_use"), ""),
        (message("max_tokens", "thinking"), "cut off"),
        (message("refusal", "text"), "filtered"),
    ]
    ask({str(number): body for number, (body, _) in enumerate(cases)}, "raw")
    assert kinds_of_error(run) == [kind for _, kind in cases]


def test_a_fence_in_a_text_that_was_cut_off_after_it_is_only_a_draft(ask, run, server):
    fence = 'Perhaps:\n```json\n{"a": 2}\n```\n'
    texts = {"draft": ("length", fence + "No, wait"), "last": ("length", fence), "whole": ("stop", fence + "Done.")}
    replies = {name: reply(choice(reason, content=text)) for name, (reason, text) in texts.items()}
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    ask(replies, output_schema=schema)
    assert run.answers == [None, {"a": 2}, {"a": 2}]
    assert "sampling.max_tokens" in run.rows[0]["output_error"]
    ask(replies, output_schema=schema, retry_invalid=True)
    assert server.prompts == ["draft"]


def test_the_payload_log_has_the_cause_of_a_non_answer(ask, run):
    ask({"thinking": reply(choice("length", reasoning="hmm"))}, payload_log="both")
    [line] = [json.loads(part.read_text()) for part in run.folder.glob("*.payloads/*.jsonl")]
    assert (line["attempts"], line["error"][:8], line["response"]) == (1, "cut off:", None)
