"""Many texts in one request to the managed vLLM, against a stand-in whose tokens are words."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

TEXTS = [f"text-{number}{' word' * (number % 7)}" for number in range(200)]


@pytest.fixture
def tokenizer_file(tmp_path):
    (tmp_path / "model").mkdir()
    return save_tokenizer(tmp_path / "model" / "tokenizer.json", pre_tokenizers.WhitespaceSplit())


@pytest.fixture
def embed(run, vllm, tokenizer_file):
    """Gives the rows that failed, by their text, after checking each of the others."""

    def ask(texts):
        job = {"url": None, "model": tokenizer_file.parent, "mode": "embed", "checks": {"max_failed_fraction": 0.5}}
        run([{"text": text} for text in texts], **job)
        assert [row["text"] for row in run.rows] == texts
        for row in run.rows:
            words = len(row["text"].split())
            if not row["output_error"]:
                assert (row["output"], row["output_prompt_tokens"]) == ([len(row["text"]), words], words)
        return {row["text"]: row["output_error"] for row in run.rows if row["output_error"]}

    return ask


def save_tokenizer(path, splitter):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = splitter
    tokenizer.save(str(path))
    return path


def test_texts_go_together_and_each_keeps_its_vector_its_tokens_and_its_key(embed, vllm):
    long = "word " * 2000
    assert not embed([*TEXTS, long])
    sent = vllm.bodies
    assert max(len(body["input"]) for body in sent if isinstance(body["input"], list)) == 64
    assert long in [body["input"] for body in sent]
    assert not embed([*TEXTS[::-1], "a new one"])
    assert [body["input"] for body in vllm.bodies[len(sent) :]] == ["a new one"]


def test_a_refused_text_and_one_with_a_broken_vector_fail_alone(embed):
    failed = embed([*TEXTS, "text-15 BAD", "text-16 NAN"])
    assert list(failed) == ["text-15 BAD", "text-16 NAN"]
    assert "a text is bad" in failed["text-15 BAD"]


def test_a_text_that_kills_vllm_is_found_and_fails_alone(embed, vllm):
    failed = embed([*TEXTS, "text-15 POISON"])
    assert (list(failed), len(vllm.starts)) == (["text-15 POISON"], 5)


@pytest.mark.parametrize("fault", ["splits otherwise", "missing", "damaged"])
def test_vllm_counts_each_text_itself_when_the_tokenizer_here_cannot(embed, tokenizer_file, fault):
    if fault == "splits otherwise":
        save_tokenizer(tokenizer_file, pre_tokenizers.Whitespace())
    elif fault == "missing":
        tokenizer_file.unlink()
    else:
        tokenizer_file.write_text("{}")
    assert not embed(TEXTS)
