"""A placeholder in another language's syntax is never sent without a word, and the remedy names its own column."""

import pytest

import rowmill
from rowmill import BadJob

ROWS = [{"id": 1, "question": "Why?", "Review Text": "Fine.", "order": {"who": "A"}, "x": 2, "answer": "So."}]
EVERY_COLUMN = '{{ id }}, {{ question }}, {{ row["Review Text"] }}, {{ order }}, {{ x }}, {{ answer }}.'
SERVER = {"url": "http://127.0.0.1:1/v1", "model": "m"}


@pytest.fixture
def check(tmp_path, caplog):
    """Gives the warnings."""

    def checking(**fields):
        rowmill.check(input=ROWS, store=tmp_path / "store", **SERVER | fields)
        return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]

    return checking


def refusal(check, **fields):
    with pytest.raises(BadJob) as raised:
        check(**fields)
    return str(raised.value)


@pytest.mark.parametrize(
    ("prompt", "remedy"),
    [
        ("Q: {question}", "Write {{ question }} instead of {question}."),
        ("Q: { Question }", "Write {{ question }} instead of { Question }."),
        ("Q: {qestion}", "Write {{ question }} instead of {qestion}."),
        (r"Q:\n{question!r}", "Write {{ question }} instead of {question!r}."),
        ("Q: $question.", "Write {{ question }} instead of $question."),
        ("Q: ${question}", "Write {{ question }} instead of ${question}."),
        ("Q: %(question)s", "Write {{ question }} instead of %(question)s."),
        ("Q: {row['question']}", "Write {{ question }} instead of {row['question']}."),
        ("question", "Write {{ question }} instead of question."),
        ("{review text}", 'Write {{ row["Review Text"] }} instead of {review text}.'),
        ("{order.who}", "Write {{ order.who }} instead of {order.who}."),
        ("{id:03d}. {question}", "Write {{ id }} and {{ question }} instead of {id:03d} and {question}."),
        ("Q: {0}", f"Instead of {{0}}, write a column's name in double braces: {EVERY_COLUMN}"),
        ("Q: {}", f"Instead of {{}}, write a column's name in double braces: {EVERY_COLUMN}"),
        ("Q: %s", f"Instead of %s, write a column's name in double braces: {EVERY_COLUMN}"),
        ("Q: {body}", f"Instead of {{body}}, write a column's name in double braces: {EVERY_COLUMN}"),
        ('Say {"ok": true}', f"Put in a column's name, in double braces: {EVERY_COLUMN}"),
    ],
)
def test_a_prompt_with_no_column_is_told_how_to_write_the_one_it_means(check, prompt, remedy):
    assert refusal(check, prompt=prompt) == f"prompt: it uses no column, so every row would ask the same. {remedy}"


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"mode": "embed", "prompt": "{question}"}, "prompt: "),
        ({"mode": "rerank", "query": "$question", "prompt": "{{ answer }}"}, "query: "),
        ({"mode": "rerank", "query": "{question}", "prompt": "Fixed."}, "query and prompt "),
        ({"messages": [{"role": "user", "content": "{question}"}]}, "messages: "),
        ({"steps": [{"name": "reply", "prompt": "{question}"}]}, "reply"),
        ({"prompt": "{{ id }}", "choices": ["a", "b"], "cascade": {"prompt": "{question}", **SERVER}}, "cheap"),
    ],
)
def test_every_kind_of_template_gets_that_remedy(check, fields, place):
    said = refusal(check, **fields)
    assert place in said and "Write {{ question }} instead of " in said


def test_a_placeholder_beside_a_real_one_is_sent_as_it_is_with_a_warning(run, server, caplog):
    run(ROWS, prompt="{{ id }}: {Question}")
    assert server.prompts == ["1: {Question}"]
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == [
        "prompt: every row is sent {Question} as plain text. To fill in the row's value, write {{ question }} instead "
        "of {Question}. To keep the text, put it inside {% raw %} and {% endraw %}."
    ]


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"prompt": "{% if id %}$question{% endif %}"}, "prompt: "),
        ({"prompt": "{{ id }}", "system": "Answer {question}."}, "system is not a template"),
        ({"messages": [{"role": "user", "content": text} for text in ("{{ id }}", "{question}")]}, "messages, turn 2"),
        ({"mode": "rerank", "query": "{{ id }} {question}", "prompt": "{{ answer }}"}, "query: "),
        ({"steps": [{"name": "reply", "prompt": "{{ id }} ${question}"}]}, "step reply: prompt: "),
        (
            {"steps": [{"name": "a", "prompt": "{{ id }}"}, {"name": "b", "prompt": "{{ a }} {question}"}]},
            "step b: prompt: ",
        ),
    ],
)
def test_the_warning_names_the_template(check, fields, start):
    (warning,) = check(**fields)
    assert warning.startswith(start) and "write {{ question }} instead of " in warning


@pytest.mark.parametrize(
    "text",
    [
        'Reply as {"answer": "..."} or {answer: string}, or with {} if unsure.',
        r"Solve for $x$, with \frac{x}{x} and a^{0}, and end with \boxed{answer}.",
        "It costs $5 or $price, in {currency}.",
        "{% raw %}{question}{% endraw %}",
        '{{ "{question}" }}',
    ],
)
def test_json_formulas_and_marked_text_are_left_alone(check, text):
    assert check(prompt="{{ question }} " + text) == []
