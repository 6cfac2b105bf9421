"""`choices` on servers that know only OpenAI's fields."""

import enum
import json

import pyarrow.parquet as pq
import pytest
from aiohttp import web

from rowmill.errors import BadJob, RowmillError
from support.commands import invoke
from support.labels import listing
from support.rows import reviews
from support.server import error, is_control, saying


@pytest.fixture
def choose(run, server):
    """The row that comes of one request, with this reply to it."""

    def one_row(labels, reply, **fields):
        server.fault = lambda body: listing({"OK": 1.0}) if is_control(body) else reply(body)
        run(reviews(1), choices=labels, checks={"max_failed_fraction": 1}, **fields)
        return run.rows[0]

    return one_row


def allowed(body):
    return body["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"]


def test_every_spelling_counts_for_its_label_in_one_request(choose, server, caplog):
    top = {"No": 0.3, "Yes": 0.25, " yes": 0.15, "ye": 0.1, "not": 0.1, "The": 0.1}
    row = choose(["yes", "no", "maybe"], lambda _: listing(top))
    assert (row["output"], row["output_confidence"]) == ("yes", pytest.approx(0.625))
    assert row["output_probabilities"] == pytest.approx([0.625, 0.375, 0])
    assert (len(server.bodies), "WARNING" in caplog.text) == (1, False)


def test_labels_that_share_a_first_token_are_told_apart_by_the_next(choose):
    reply = listing({"very": 0.6, "neutral": 0.4}, {" good": 0.55, " bad": 0.45})
    row = choose(["very good", "very bad", "neutral"], lambda _: reply)
    assert (row["output"], row["output_probabilities"]) == ("neutral", pytest.approx([0.33, 0.27, 0.4]))


def test_a_shared_start_that_the_model_did_not_take_is_divided_by_another_request(choose, server):
    def reply(body):
        if "response_format" not in body:
            return listing({"neutral": 0.6, "very": 0.4})
        return listing({'{"label":"': 1}, {"very": 1}, {" bad": 0.75, " good": 0.25}, {'"}': 1})

    row = choose(["very good", "very bad", "neutral"], reply)
    assert row["output_probabilities"] == pytest.approx([0.1, 0.3, 0.6])
    assert (allowed(server.bodies[1]), row["output_prompt_tokens"]) == (["very good", "very bad"], 18)


def test_a_number_that_starts_another_has_what_does_not_go_on(choose):
    row = choose([1, 2, 10], lambda _: listing({"1": 0.8, "2": 0.2}, {"0": 0.75, ".": 0.25}))
    assert (row["output"], row["output_probabilities"]) == ("10", pytest.approx([0.2, 0.2, 0.6]))


@pytest.mark.parametrize(
    ("labels", "top", "expected"),
    [
        (["yes", "no", "not sure"], {"yes": 0.45, "not": 0.3, "no": 0.25}, [0.45, 0.25, 0.3]),
        (["yes", "no", "not sure"], {"yes": 0.45, "Not": 0.3, " no": 0.25}, [0.45, 0.25, 0.3]),
        ([1, 9, 10], {"9": 0.4, "10": 0.35, "1": 0.25}, [0.25, 0.4, 0.35]),
        (["Important", "Irrelevant", "Spam"], {"Spam": 0.3, "I": 0.3, " ": 0.2, "Important": 0.2}, [0.4, 0, 0.6]),
    ],
)
def test_a_token_that_only_looks_like_a_labels_start_does_not_count_for_it(choose, server, labels, top, expected):
    assert choose(labels, lambda _: listing(top))["output_probabilities"] == pytest.approx(expected)
    assert len(server.bodies) == 1


def test_a_model_that_starts_by_thinking_is_warned_of_also_from_the_store(choose, server, caplog):
    for asked in (1, 0):
        caplog.clear()
        row = choose(["yes", "no"], lambda _: listing({"<think>": 0.97, "no": 0.02, "yes": 0.01}))
        assert (row["output"], len(server.bodies)) == ("no", asked)
        assert "hold under 25% of the model's probability" in caplog.text


@pytest.mark.parametrize("refuses", [True, False], ids=["refused", "ignored"])
def test_a_server_without_log_probabilities_gives_the_label_by_a_schema_and_says_so(run, server, caplog, refuses):
    def reply(body):
        if refuses and "logprobs" in body:
            return error(400, "logprobs is not supported")
        return None if is_control(body) else saying(json.dumps({"label": allowed(body)[1]}))

    server.fault = reply
    run(choices=["yes", "no"], output=run.folder / "out.parquet")
    table = pq.read_table(run.folder / "out.parquet")
    assert table["output"].to_pylist() == ["no"] * 20
    assert (table["output_confidence"].null_count, table["output_probabilities"].null_count) == (20, 20)
    assert len(server.bodies) == 20
    assert "no log probabilities for 20 rows" in caplog.text


def test_an_answer_that_is_no_label_fails_its_row_and_is_not_stored(choose, server):
    for _ in range(2):
        row = choose(["yes", "no"], lambda _: saying("Perhaps"))
        assert (row["output"], bool(server.bodies)) == (None, True)
        assert row["output_error"].startswith("invalid output: the answer is none of choices")


def test_a_filtered_reply_gives_no_label(choose):
    reply = {"choices": [{"message": {"content": "yes"}, "finish_reason": "content_filter"}]}
    assert choose(["yes", "no"], lambda _: web.json_response(reply))["output_error"].startswith("filtered")


def test_a_server_that_lists_only_five_tokens_is_asked_for_five(run, server):
    server.fault = lambda body: error(400, "at most 5") if body["top_logprobs"] > 5 else listing({"no": 0.9})
    run(choices=["yes", "no"])
    assert (set(run.answers), [body["top_logprobs"] for body in server.bodies]) == ({"no"}, [5] * 20)


def test_spent_credit_is_not_taken_for_a_lack_of_log_probabilities(run, server):
    server.fault = lambda _: error(400, "Your credit balance is too low")
    with pytest.raises(RowmillError, match="credit balance"):
        run(choices=["yes", "no"])
    assert not run.output.exists()


def test_other_labels_or_another_order_are_asked_again(choose, server):
    for labels, asked in [(["yes", "no"], 1), (["yes", "no"], 0), (["no", "yes"], 1), (["no", "yes", "maybe"], 1)]:
        row = choose(labels, lambda _: listing({"yes": 0.75, "no": 0.25}))
        assert (row["output_probabilities"][labels.index("yes")], len(server.bodies)) == (0.75, asked)


def test_an_enum_gives_its_values(run):
    assert run.job(choices=enum.Enum("Mood", {"UP": "happy", "DOWN": "sad"})).choices == ["happy", "sad"]


def test_the_flag_takes_labels_between_commas(run, server):
    server.fault = lambda _: listing({"no": 0.9})
    flags = ["--input", run.input, "--output", run.output, "--url", server.url, "--input-column", "text"]
    assert invoke("run", *flags, "--choices", "yes,no", "--no-prefect").exit_code == 0
    assert run.rows[0]["output_probabilities"] == [0, 1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"choices": ["yes"]}, "one label leaves nothing to choose"),
        ({"choices": ["yes", " yes"]}, "yes is there twice"),
        ({"choices": ["yes", None]}, "null is not text"),
        ({"choices": ["yes", " "]}, "is blank"),
        ({"choices": list(range(1001))}, "the limit is 1,000"),
        ({"choices": ["a", "b"], "sampling": {"temperature": 1}}, "sampling.temperature has no effect beside choices"),
        ({"choices": ["a", "b"], "output_schema": {"type": "string"}}, "output_schema has no effect beside choices"),
        ({"choices": ["a", "b"], "mode": "embed"}, "choices"),
        ({"cascade": {"model": "small"}}, "cascade needs choices"),
        ({"choices": ["a", "b"], "cascade": {"agreement": 0.9}}, "there is no cheap model"),
        ({"choices": ["a", "b"], "cascade": {"model": "small", "agreement": 95}}, "cascade.agreement"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, fields, message):
    with pytest.raises((BadJob, ValueError), match=message):
        run.job(**fields)
