import pytest

from support.commands import invoke
from support.rows import reviews, write_rows
from support.vllm import CHAT_MODEL


@pytest.fixture
def check(tmp_path):
    def checking(rows, *flags):
        result = invoke("check", "--input", write_rows(tmp_path / "in.jsonl", rows), *flags)
        assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
        return result

    return checking


SERVER = ["--url", "http://127.0.0.1:1/v1", "--model", "m"]


def test_it_shows_prompts_and_counts_with_no_server_of_any_kind(check):
    result = check(
        [*reviews(4), *reviews(2), {"text": ""}], *SERVER, "--prompt", "Review: {{ text }}", "--system", "Hi"
    )
    assert result.exit_code == 0
    assert "in.jsonl line 2\n  system: Hi\n  user: Review: review 1\n" in result.stdout
    assert "7 rows: 4 to ask, 2 repeated, 1 empty.\n4 distinct requests, 0 stored answers." in result.stdout


def test_it_counts_stored_answers(run, server):
    run(limit=5)
    result = invoke("check", "--input", run.input, "--output", run.output, *SERVER, "--input-column", "text")
    assert "20 distinct requests, 5 stored answers." in result.stdout


def test_it_refuses_what_a_run_would_refuse(check):
    assert check(reviews(2), *SERVER, "--prompt", "{{ txt }}").exit_code == 3
    typo = "[{type: expect_column_values_to_not_be_null, kwargs: {column: outptu}}]"
    result = check(reviews(2), *SERVER, "--input-column", "text", "--checks.output", typo)
    assert (result.exit_code, "outptu" in result.stderr) == (2, True)


def test_it_estimates_tokens_and_cost_and_names_the_rows_that_will_not_fit(check):
    from transformers import AutoTokenizer

    rows = [{"input": "Name a colour."}, {"input": "word " * 300}, {"input": "And another?"}]
    chats = [[{"role": "user", "content": row["input"]}] for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    short, long, other = (
        len(ids) for ids in tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    )
    flags = ["--model", CHAT_MODEL, "--engine", "vllm", "--engine-options.max_model_len", 128, "--max-tokens", 50]
    shown = check(rows, *flags, "--input-price", 1e6, "--output-price", 2e6).stdout
    assert f"about {short + other} in (the longest prompt has {long}), at most 100 out" in shown
    assert f"Cost: at most {short + other + 200}.00" in shown
    assert (
        f"1 request will not fit the context of 128 beside max_tokens (50), and fail:\n  in.jsonl line 2: {long}"
        in shown
    )


@pytest.mark.parametrize(
    ("prompt", "shared"),
    [
        ("{{ question }} {{ passage }}", "({{ passage }})"),
        ("{{ question }} " + "Answer with care. " * 20, "(fixed text)"),
        ("{{ passage }} {{ question }} Answer:", None),
    ],
)
def test_it_says_when_a_template_defeats_the_prefix_cache(check, prompt, shared):
    rows = [{"question": f"why {number}?", "passage": f"passage {number % 3} " * 50} for number in range(12)]
    advice = [line for line in check(rows, *SERVER, "--prompt", prompt).stdout.splitlines() if "prefix cache" in line]
    assert [shared in line for line in advice] == ([True] if shared else [])
