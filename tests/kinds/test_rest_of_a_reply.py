"""Reasoning, tool calls, log probabilities and token details."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web

from rowmill.errors import BadJob, RowmillError
from support.labels import listing
from support.rows import reviews
from support.server import saying

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The forecast.", "parameters": CITY}
TAKES_FAILURES = {"checks": {"max_failed_fraction": 1}}


@pytest.fixture
def answer(run, server):
    """The row that comes of a reply with these messages."""

    def one_row(*messages, finish_reason="stop", usage=None, **fields):
        choices = [{"message": message, "finish_reason": finish_reason} for message in messages]
        server.fault = lambda _: web.json_response({"choices": choices, "usage": usage})
        output = run.folder / "out.parquet"
        one_row.manifest = run(reviews(1), output=output, **TAKES_FAILURES | fields)
        one_row.schema = pq.read_schema(output)
        return pq.read_table(output).to_pylist()[0]

    return one_row


def calling(name, arguments):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    "message",
    [
        {"content": "4", "reasoning": "two and two"},
        {"content": "4", "reasoning_content": "two and two"},
        {"content": [{"type": "thinking", "thinking": "two and two"}, {"type": "text", "text": "4"}]},
        {"content": "<think>\ntwo and two\n</think>\n\n4"},
        {"content": "two and two</think>4"},
    ],
)
def test_reasoning_goes_into_its_column_and_out_of_the_answer(answer, message):
    row = answer(message, reasoning=True)
    assert (row["output"], row["output_reasoning"]) == ("4", "two and two")


def test_reasoning_is_stored_anyway_and_its_column_costs_no_request(answer, server, caplog):
    message = {"content": "4", "reasoning_content": "two and two"}
    assert "output_reasoning" not in answer(message)
    assert "set reasoning to true: nothing is asked again" in caplog.text
    assert (answer(message, reasoning=True)["output_reasoning"], server.bodies) == ("two and two", [])


@pytest.mark.parametrize("text", ["<think>two and", "two and"])
def test_thinking_that_is_cut_off_is_no_answer(answer, text):
    row = answer({"content": text}, finish_reason="length", reasoning=True)
    assert (row["output"], row["output_error"][:8]) == (None, "cut off:")
    row = answer({"content": f"{text} two</think>It is"}, finish_reason="length", reasoning=True, retry_invalid=True)
    assert row["output"] == "It is"


def test_each_sample_has_its_own_reasoning_beside_a_typed_answer(answer):
    messages = {"content": '<think>hm</think>{"city": "Oslo"}'}, {"content": '{"city": "</think>"}'}
    row = answer(*messages, reasoning=True, output_schema=CITY, sampling={"n": 2, "temperature": 1})
    assert ([one["city"] for one in row["output"]], row["output_reasoning"]) == (["Oslo", "</think>"], ["hm", None])


@pytest.mark.parametrize("tool", [WEATHER, {"type": "function", "function": WEATHER}])
def test_a_tool_call_is_a_typed_value(answer, server, tool):
    row = answer(calling("weather", {"city": "Oslo", "days": 2}), tools=[tool], tool_choice="weather")
    assert (row["output"], row["output_error"]) == (None, None)
    assert row["output_tool_calls"] == [{"id": "c1", "name": "weather", "arguments": {"city": "Oslo", "days": 2}}]
    assert answer.schema.field("output_tool_calls").type.value_type["arguments"].type["days"].type == pa.int64()
    assert server.bodies[0]["tools"] == [{"type": "function", "function": WEATHER}]
    assert server.bodies[0]["tool_choice"] == {"type": "function", "function": {"name": "weather"}}


def test_a_call_without_text_is_reused_until_the_tools_change(answer, server):
    for tool, asked in [(WEATHER, 1), (WEATHER, 0), (WEATHER | {"description": "Rain?"}, 1)]:
        message, usage = calling("weather", {"city": "Oslo"}), {"completion_tokens": 30}
        assert answer(message, finish_reason="tool_calls", usage=usage, tools=[tool])["output_tool_calls"]
        assert len(server.bodies) == asked


def test_an_answer_without_a_call_has_an_empty_list(answer):
    row = answer({"content": "Sunny"}, tools=[WEATHER])
    assert (row["output"], row["output_tool_calls"]) == ("Sunny", [])


@pytest.mark.parametrize(
    ("message", "cause"),
    [(calling("stocks", {}), "called stocks, which is not"), (calling("weather", {"days": 2}), "its call to weather")],
)
def test_a_call_that_no_tool_takes_fails_its_row_until_it_is_asked_again(answer, message, cause):
    assert cause in answer(message, tools=[WEATHER])["output_error"]
    assert answer(calling("weather", {"city": "Oslo"}), tools=[WEATHER], retry_invalid=True)["output_error"] is None


@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_call_that_was_asked_for_and_cut_off_fails_its_row(answer, choice):
    row = answer({"content": '<tool_call>{"name": "wea'}, finish_reason="length", tools=[WEATHER], tool_choice=choice)
    assert "asks for a call, and there is none. Raise sampling.max_tokens" in row["output_error"]


def test_tools_whose_parameters_clash_give_json(run, server):
    other = {"name": "zip", "parameters": {"type": "object", "properties": {"city": {"type": "integer"}}}}
    choice = {"message": calling("zip", {"city": 150}), "finish_reason": "tool_calls"}
    server.fault = lambda _: web.json_response({"choices": [choice]})
    run(reviews(1), tools=[WEATHER, other])
    assert run.rows[0]["output_tool_calls"][0]["arguments"] == {"city": 150}


def test_log_probabilities_come_with_the_likeliest_tokens(run, server):
    server.fault = lambda _: listing({"a": 1.0}, {"b": 1.0, "c": 0.5})
    run(reviews(1), sampling={"logprobs": 2, "max_tokens": 2})
    first, second = run.rows[0]["output_logprobs"]
    assert first == {"token": "a", "logprob": 0, "top_logprobs": [{"token": "a", "logprob": 0}]}
    assert second["top_logprobs"][1] == {"token": "c", "logprob": pytest.approx(-0.693, abs=1e-3)}
    assert (server.bodies[0]["logprobs"], server.bodies[0]["top_logprobs"]) == (True, 2)


def test_a_server_that_ignores_logprobs_stops_the_run(run, server):
    server.fault = lambda _: saying("4")
    with pytest.raises(RowmillError, match=r"sampling\.logprobs: the server ignores it"):
        run(sampling={"logprobs": 0})


def test_cached_and_reasoning_tokens_are_counted_when_they_are_paid_for(answer):
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}}
    usage |= {"completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 4}}
    assert "output_cached_tokens" not in answer({"content": "4"}, usage=usage)
    assert answer.manifest["tokens"] == {"prompt": 9, "completion": 5, "cached": 8, "reasoning": 4}
    row = answer({"content": "4"}, token_details=True)
    assert (row["output_cached_tokens"], row["output_reasoning_tokens"]) == (8, 4)
    assert answer.manifest["tokens"] == {"prompt": 0, "completion": 0}


@pytest.mark.parametrize("option", ["presence_penalty", "frequency_penalty", "min_p"])
def test_a_sampling_option_is_sent_only_when_set_and_is_in_the_key(run, server, option):
    run(sampling={"temperature": 1})
    assert option not in server.bodies[0]
    run(sampling={"temperature": 1, option: 0.5})
    assert [body[option] for body in server.bodies] == [0.5] * 20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"description": "x"}]}, "number 1 has no name"),
        ({"tools": [WEATHER, WEATHER]}, "two of them are named weather"),
        ({"tools": [{"type": "web_search"}]}, "only a function"),
        ({"tools": [WEATHER], "tool_choice": "wether"}, "Did you mean weather"),
        ({"tool_choice": "required"}, "no effect without tools"),
        ({"sampling": {"min_p": 0.1}}, "min_p is for sampling"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, fields, message):
    with pytest.raises((BadJob, ValueError), match=message):
        run.job(**fields)
