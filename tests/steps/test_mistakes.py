"""A mistake in any step is found before the first request."""

import pytest

import rowmill
from rowmill import BadJob, InputRefused

ASK = {"name": "answer", "prompt": "{{ text }}"}
SCORED = ASK | {"output_schema": {"type": "object", "properties": {"score": {"type": "integer"}}}}
PART = {"name": "part", "split": "text", "size": 9}


def computing(text):
    return {"steps": [ASK, {"name": "x", "compute": text}]}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"steps": [ASK, {"name": "b", "prompt": "{{ answr }}"}]}, "step b: .*answr.*Did you mean answer"),
        ({"steps": [{"name": "b", "prompt": "{{ answer }}"}, ASK]}, "step b: .*the columns are id, text"),
        ({"steps": [SCORED, {"name": "b", "prompt": "{{ answer.scor }}"}]}, "step b: .*Did you mean score"),
        ({"steps": [ASK, {"name": "b", "prompt": "{{ answer.score }}"}]}, "step b: .*answer is text"),
        ({"steps": [ASK, {"name": "b", "prompt": "{{ answer"}]}, "step b: prompt, line 1"),
        ({"steps": [ASK, ASK]}, "step answer: an earlier step has that name"),
        ({"steps": [ASK, ASK | {"name": "Text"}]}, "step Text: .*already has a column text.*another name"),
        ({"steps": [ASK, {"prompt": "{{ text }}"}]}, "step 2: it needs a name"),
        ({"steps": [ASK | {"max_tokens": 5}]}, "Did you mean sampling.max_tokens"),
        ({"steps": [ASK | {"sampling": {"max_tokens": 0}}]}, "step answer: sampling.max_tokens: it should be"),
        ({"steps": [ASK | {"checks": {}}]}, "checks is for the whole job"),
        ({"steps": [ASK | {"mode": "embed", "system": "x"}]}, "step answer: system has no effect in mode embed"),
        (
            {"steps": [ASK, {"name": "b", "engine": "transformers", "prompt": "{{ text }}", "model": "./no"}]},
            "step b: model",
        ),
        ({"steps": [ASK], "prompt": "{{ text }}"}, "prompt has no effect beside steps"),
        ({"steps": [ASK, {"name": "x", "compute": "1", "filter": "true"}]}, "both compute and filter"),
        ({"steps": [ASK, {"filtr": "true"}]}, "Did you mean filter"),
        ({"steps": [ASK, "filter"]}, "steps: number 2 has no fields"),
        ({"steps": [ASK, {"filter": "len(answer)"}]}, "step filter: .*gives int64, not true or false"),
        ({"steps": [ASK, {"filter": 'answer = "yes"'}]}, "For text, write 'yes'"),
        ({"steps": [ASK, {"filter": "answer > 3"}]}, "write answer::double"),
        ({"steps": [SCORED, {"filter": "answer.scor > 3"}]}, "step filter: .*scor"),
        (
            {"steps": [ASK, ASK | {"name": "b", "when": "anser = 'x'"}]},
            "step b: .*when uses anser.*Did you mean answer",
        ),
        ({"steps": [ASK | {"sampling": {"n": 2, "temperature": 1}}, {"filter": "answer = 'yes'"}]}, "answer is list"),
        ({"steps": [ASK, {"filter": "id in ('1', 'abc')"}]}, "^step filter: id in .*id is int64"),
        ({"steps": [ASK, {"filter": "row_error is null"}]}, "added after the last step"),
        ({"steps": [PART, SCORED, {"collect": "part"}, {"name": "b", "prompt": "{{ answer.score }}"}]}, "is a list"),
        (
            {"steps": [PART, SCORED, {"collect": "part"}, {"name": "b", "prompt": "{{ answer | sum('scor') }}"}]},
            "Did you mean score",
        ),
        ({"steps": [SCORED], "select": ["answer.score"]}, "add a compute step"),
        (computing("list_transform([id], x -> x + 1)"), "lambda x:"),
        (computing("{{ answer }}"), "not a SQL expression"),
        (computing("lenn(answer)"), 'Did you mean "len"'),
        (computing("id text"), "has text after its end"),
        (computing("avg(id)"), "sums up several rows"),
        (computing("row_number() over ()"), "window function"),
        (computing("unnest([1, 2])"), "Use an explode step"),
        (computing("random()"), "no run could resume"),
        (computing("(select content from read_text('in.jsonl'))"), "a subquery"),
        (computing("1; copy (select 1) to 'x.csv'"), "not a SQL expression"),
        ({"steps": [ASK, {"name": "x", "explode": "answer"}]}, "gives string, not a list"),
        ({"steps": [ASK, PART | {"split": "id"}]}, "gives int64, not text"),
        ({"steps": [ASK, PART | {"overlap": 9}]}, "overlap .9. must be less than size"),
        ({"steps": [ASK, {"name": "part", "split": "text"}]}, "step part: size: it is missing"),
        ({"steps": [ASK, PART, {"collect": "parts"}]}, "Did you mean part"),
        ({"steps": [ASK, PART, {"collect": "part"}, {"collect": "part"}]}, "still to be collected"),
        ({"steps": [PART, ASK, {"collect": "part"}, {"filter": "upper(answer) = 'A'"}]}, r"upper\(VARCHAR\[\]\)"),
        ({"steps": [PART, ASK, {"collect": "part"}], "formatter": "request-response"}, "collect has made lists"),
        ({"steps": [ASK], "select": ["answr"]}, "select has answr.*Did you mean answer"),
        ({"steps": [ASK], "select": ["id", "ID"]}, "select has id twice"),
        ({"steps": [ASK], "metrics": {"m": "len(answer)"}}, "metrics.m: .*a value for each row"),
        ({"steps": [ASK], "metrics": {"m": "avg(answer = 'a')"}}, r"write avg\(\(...\)::int\)"),
        ({"steps": [ASK], "metrics": {"m": "avg(nothing)"}}, "metrics.m uses nothing"),
        ({"steps": [ASK], "where": "answer = 'a'"}, "where uses answer, but the columns are id, text"),
        (
            {"steps": [ASK], "checks": {"output": {"type": "expect_column_to_exist", "kwargs": {"column": "output"}}}},
            "checks.output",
        ),
    ],
)
def test_a_mistake_is_named_before_any_request(run, server, fields, said):
    with pytest.raises((BadJob, InputRefused), match=said):
        rowmill.run(run.job(prompt=None), progress=False, **fields)
    assert server.prompts == []
