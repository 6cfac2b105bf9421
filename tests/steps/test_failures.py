"""A failure is carried from step to step, and never passes for an answer."""

import pytest

from rowmill import OutputRejected
from support.server import error, prompt_of

ASK = {"name": "answer", "prompt": "{{ text }}"}
JUDGE = {"name": "judge", "prompt": "Judge {{ text }}: {{ answer }}"}
FAILED = "step answer failed: HTTP 400: unfit"
WORDS = {"name": "word", "explode": "string_split(text, ' ')"}


def test_a_row_that_needs_a_failed_value_is_not_asked_and_names_the_step(steps, server, refusing):
    beside = {"name": "beside", "prompt": "{{ text }}!"}
    filled = {"name": "filled", "compute": "coalesce(judge, 'none')"}
    _, row = steps(["a", "bad"], ASK, JUDGE, beside, filled, **refusing)
    assert sorted(server.prompts) == ["Judge a: echo a", "a", "a!", "bad", "bad!"]
    assert (row["answer_error"], row["judge"], row["filled"], row["beside"]) == (
        "HTTP 400: unfit",
        None,
        None,
        "echo bad!",
    )
    assert row["judge_error"] == row["filled_error"] == row["row_error"] == FAILED
    assert [step["failed"] for step in steps.manifest["steps"]] == [1, 1, 0, 1]
    assert steps.manifest["rows"]["failed"] == 1
    assert steps.manifest["errors"] == {
        "step answer failed: HTTP 400": {"rows": 1, "first": "in.jsonl line 2", "message": FAILED}
    }
    server.fault = None
    assert steps(None, ASK, JUDGE, beside, filled)[1]["filled"] == "echo Judge bad: echo bad"
    assert server.prompts == ["bad", "Judge bad: echo bad"]


def test_when_passes_a_failure_on_only_if_it_is_needed(steps, refusing):
    needs = {"name": "needs", "when": "answer is null", "prompt": "{{ text }}?"}
    rescue = {"name": "rescue", "when": "answer_error is not null", "prompt": "{{ text }}!"}
    _, row = steps(["a", "bad"], ASK, JUDGE | {"when": "text = 'a'"}, needs, rescue, **refusing)
    assert (row["judge_error"], row["needs_error"], row["rescue"]) == (None, FAILED, "echo bad!")


def test_a_broken_input_row_is_asked_by_no_step(run, steps, server):
    run.input.write_text('{"text": "a"}\n{"text": \n')
    rows = steps(None, {"filter": "text = 'a'"}, ASK, checks={"on_invalid": "mark", "max_failed_fraction": 0.5})
    assert server.prompts == ["a"]
    assert rows[1]["answer_error"].startswith("invalid input: in.jsonl line 2")
    assert list(steps.manifest["errors"]) == ["invalid input"]


@pytest.mark.parametrize("condition", ["answer = 'echo a'", "text = 'a'"])
def test_a_filter_keeps_a_failed_row_and_no_later_step_asks_it(steps, server, refusing, condition):
    rows = steps(
        ["a", "bad", "c"], ASK, {"filter": condition}, {"name": "next", "prompt": "Next {{ text }}"}, **refusing
    )
    assert [(row["text"], row["next_error"]) for row in rows] == [("a", None), ("bad", FAILED)]
    assert [prompt for prompt in server.prompts if "Next" in prompt] == ["Next a"]


def test_a_filter_that_reads_the_error_drops_the_row_and_the_budget_still_counts_it(steps, refusing):
    written = (ASK, JUDGE, {"filter": "judge_error is null and len(judge) > 0"})
    assert [row["text"] for row in steps(["a", "bad"], *written, **refusing)] == ["a"]
    assert (steps.counts["filter"]["failed"], len(steps.manifest["errors"])) == (1, 1)
    with pytest.raises(OutputRejected, match="50% of the rows failed on their way"):
        steps(None, *written)


def test_a_row_that_an_expression_cannot_take_fails_alone(steps, refusing):
    rows = [{"text": text} for text in ("1", "one", None)]
    number, kept = {"name": "number", "compute": "text::int"}, {"filter": "text::int > 0"}
    assert [(row["number"], bool(row["number_error"])) for row in steps(rows, number, **refusing)] == [
        (1, False),
        (None, True),
        (None, False),
    ]
    assert "Could not convert string 'one'" in steps(rows, kept, **refusing)[1]["row_error"]
    assert steps(rows, ASK | {"when": "text::int > 0"}, **refusing)[1]["answer_error"].startswith("step answer failed")
    assert list(steps.manifest["errors"]) == ["step answer failed: expression"]


def test_a_collect_over_a_failed_part_is_not_whole(steps, server, refusing):
    written = (WORDS, ASK | {"prompt": "{{ word }}"}, {"collect": "word"}, JUDGE, {"name": "n", "compute": "len(word)"})
    whole, broken = steps(["a b", "c bad d"], *written, **refusing)
    assert (whole["answer"], whole["answer_error"], whole["word_index"]) == (["echo a", "echo b"], None, [0, 1])
    assert (broken["answer"], broken["answer_error"], broken["judge_error"], broken["n"]) == (None, FAILED, FAILED, 3)
    assert steps.manifest["errors"]["step answer failed: HTTP 400"]["first"] == "in.jsonl line 2, word 2 of 3"
    assert sum("Judge" in prompt for prompt in server.prompts) == 1


def test_select_cannot_hide_a_failure(run, steps, refusing):
    written = (ASK, JUDGE, {"filter": "judge is not null"})
    assert steps(["a"], *written, select=["text"]) == [{"text": "a"}]
    assert steps(["a", "bad"], *written, select=["text"], **refusing)[1] == {"text": "bad", "row_error": FAILED}
    assert list(steps(None, *written, select=["text", "judge_error"], **refusing)[1]) == ["text", "judge_error"]
    run(select=["output"], **refusing)
    assert run.rows[1] == {"output": None, "row_error": "HTTP 400: unfit"}


@pytest.mark.parametrize(
    ("written", "share"),
    [
        ([ASK, {"filter": "text = '1'"}], 0.1),  # Not one of the two rows that are left.
        ([ASK, {"name": "n", "explode": "range(if(answer is null, 1, 100))"}], 0.1),  # Nor one of 901.
        ([{"filter": "text in ('1', 'bad')"}, ASK], 0.5),
        (
            [
                {"name": "n", "explode": "range(5)"},
                ASK | {"prompt": "{{ n }}{{ '' if n else text }}"},
                {"collect": "n"},
            ],
            0.1,
        ),
    ],
)
def test_dropping_or_repeating_rows_does_not_change_the_share_that_failed(steps, refusing, written, share):
    rows = [*map(str, range(9)), "bad"]
    steps(rows, *written, checks={"max_failed_fraction": share})
    with pytest.raises(OutputRejected):
        steps(rows, *written, checks={"max_failed_fraction": share - 0.01})


def test_a_step_whose_few_rows_all_fail_does_not_stop_a_run_that_is_within_its_budget(steps, refusing):
    rows = steps([*map(str, range(9)), "bad"], ASK | {"when": "text = 'bad'"}, checks={"max_failed_fraction": 0.1})
    assert rows[9]["row_error"] == FAILED


def test_failures_after_a_collect_add_to_those_before_it(steps, server):
    server.fault = lambda body: error(400) if prompt_of(body) in ("0", "Then 1") else None
    written = (
        WORDS,
        ASK,
        {"filter": "answer_error is null"},
        {"collect": "word"},
        JUDGE | {"prompt": "Then {{ text }}"},
    )
    with pytest.raises(OutputRejected, match="20% of the rows failed"):
        steps(list(map(str, range(10))), *written, checks={"max_failed_fraction": 0.15})


def test_an_expression_that_reads_a_steps_error_can_fall_back(steps, refusing):
    rescue = {"name": "rescue", "when": "answer_error is not null", "prompt": "{{ text }}!"}
    best = {"name": "best", "compute": "if(answer_error is null, answer, rescue)"}
    rows = steps(["a", "bad"], ASK, rescue, best, **refusing)
    assert [(row["best"], row["row_error"]) for row in rows] == [("echo a", None), ("echo bad!", FAILED)]


def test_a_step_after_a_filter_warns_that_nothing_will_be_published_only_when_that_is_so(steps, refusing, caplog):
    written = (ASK, {"filter": "answer = 'echo 0'"}, JUDGE)
    assert len(steps([*map(str, range(9)), "bad"], *written, checks={"max_failed_fraction": 0.1})) == 2
    assert "cannot be asked" not in caplog.text
    with pytest.raises(OutputRejected):
        steps(None, *written, checks={"max_failed_fraction": 0.09})
    assert "1 row cannot be asked, more than" in caplog.text
