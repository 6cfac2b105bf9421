"""Codecs do no I/O, so they are judged on bytes alone."""

import json

import pytest

from rowmill.engines.codec import Target
from rowmill.engines.openai.codecs import CODECS
from rowmill.engines.statuses import HttpResponse
from rowmill.errors import Refused, RetryLater, RowError, Throttled
from rowmill.job.sampling import Sampling
from rowmill.job.settings import RequestSettings
from rowmill.store import Answer
from rowmill.types import Failure, Request, Sample, TokenLogprob, ToolCall


def codec(mode="generate", **sampling):
    return CODECS[mode](RequestSettings(mode, Sampling(**sampling)), Target("m", ("http://127.0.0.1:9/v1",)))


@pytest.mark.parametrize("extra", [{}, {"seed": 3}, {"seed": None}, {"messages": []}, {"model": None, "a": [1]}])
@pytest.mark.parametrize("seed", [None, 0, 7])
def test_extra_body_wins_over_a_chat_requests_own_fields_and_no_field_is_sent_twice(extra, seed):
    settings = RequestSettings("generate", Sampling(temperature=1, max_tokens=5))
    chat = CODECS["generate"](settings, Target("m", (), {"extra_body": extra}))
    body = {"messages": [{"role": "user", "content": 'é "}'}]}
    sent = chat.encode(Request(b"", json.dumps(body).encode(), seed=seed))
    whole = body | {"model": "m", "temperature": 1, "max_tokens": 5, "seed": seed} | extra
    assert json.loads(sent.body) == {name: value for name, value in whole.items() if value is not None}
    assert sent.body.count(b'"seed"') <= sent.body.count(b'"messages"') == 1


@pytest.mark.parametrize(
    ("body", "path"),
    [
        ({"messages": [{"role": "user", "content": "é", "id": 2**70}]}, "/chat/completions"),
        ({"prompt": "messages"}, "/completions"),
        ({"prompt": [5, 6]}, "/completions"),
    ],
)
def test_a_request_goes_out_whole_with_its_seed_and_the_jobs_settings(body, path):
    sent = codec(temperature=1).encode(Request(b"", json.dumps(body).encode(), seed=7))
    settings = {"seed": 7, "max_tokens": 256, "temperature": 1, "model": "m"}
    assert (sent.path, json.loads(sent.body)) == (path, body | settings)


def test_each_sample_has_its_own_text_finish_reason_reasoning_tool_calls_and_log_probabilities():
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    choices = [
        {"index": 1, "finish_reason": "length", "message": {"content": "b", "reasoning": "hm", "tool_calls": [call]}},
        {"index": 0, "finish_reason": "stop", "message": {"content": "a", "tool_calls": "odd"}},
    ]
    choices[1]["logprobs"] = {"content": [{"token": "a", "logprob": -0.5}]}
    body = json.dumps({"choices": choices, "usage": {"prompt_tokens": 3, "completion_tokens": 2}}).encode()
    reply = codec(n=2, temperature=1).decode(body)
    assert reply.output == [
        Sample("a", "stop", logprobs=(TokenLogprob("a", -0.5),)),
        Sample("b", "length", reasoning="hm", tool_calls=(ToolCall("c1", "add", "{}"),)),
    ]
    payload, *counts = Answer.of(reply)
    rest = {"reasoning": [None, "hm"], "tool_calls": [[], [["c1", "add", "{}"]]], "logprobs": [[["a", -0.5, []]], []]}
    assert (json.loads(payload), counts) == (["a", "b", rest], ["length", 3, 2])


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"choices": []}', b'{"choices": [{"text": 5}]}'])
def test_a_reply_of_another_shape_is_tried_again(body):
    with pytest.raises(RetryLater, match="bad reply"):
        codec().decode(body)


@pytest.mark.parametrize(
    ("mode", "status", "code", "error", "failure"),
    [
        ("generate", 400, "context_length_exceeded", RowError, Failure("too long", "no", 400)),
        ("generate", 429, None, Throttled, Failure("HTTP 429", "no", 429)),
        ("embed", 500, None, RetryLater, Failure("HTTP 500", "no", 500)),
        ("generate", 403, None, Refused, Failure("HTTP 403", "no", 403)),
        ("raw", 404, None, Refused, Failure("HTTP 404", '{"error": {"message": "no", "code": null}}', 404)),
    ],
)
def test_an_error_has_a_kind_and_a_status(mode, status, code, error, failure):
    body = json.dumps({"error": {"message": "no", "code": code}}).encode()
    found = codec(mode).classify_error(HttpResponse("server", status, {}, body))
    assert (type(found), found.failure) == (error, failure)


@pytest.mark.parametrize(("wanted", "role"), [(True, "assistant"), (True, "user"), (False, "assistant")])
def test_only_a_final_assistant_message_is_continued_and_only_on_request(wanted, role):
    sending = CODECS["generate"](RequestSettings(continue_final_message=wanted), Target("m"))
    messages = [{"role": "user", "content": "Count."}, {"role": role, "content": "1, 2,"}]
    body = json.loads(sending.encode(Request(b"", json.dumps({"messages": messages}).encode())).body)
    expected = (True, False) if wanted and role == "assistant" else (None, None)
    assert (body.get("continue_final_message"), body.get("add_generation_prompt")) == expected
