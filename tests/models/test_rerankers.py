"""Mode rerank on transformers, judged by sentence-transformers."""

import json
from pathlib import Path

import pytest

import rowmill
from rowmill import BadJob
from support.models import SCORER, SENTENCES, SMALL, ask, save_untrained

EXAMPLE = Path(__file__).parents[2] / "examples" / "rerank" / "job.yaml"
LONG = "The river turns the wheel, and the wheel turns the stones. " * 60
PAIRS = [("Why?", "Because."), (' Café "crème" ', "世界"), ("What turns?", LONG), (LONG, "A wheel."), (LONG, LONG[9:])]


def scores(model, pairs, **fields):
    bodies = [{"query": query, "text": text} for query, text in pairs]
    return ask(model, bodies, mode="rerank", query="unused", **fields)


def cross_encoder(model, **settings):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model), **settings)


@pytest.fixture
def scorer(tmp_path):
    """Makes a tiny one."""
    head, usual = "AutoModelForSequenceClassification", SMALL | {"num_labels": 1}
    return lambda **settings: save_untrained(tmp_path / "model", "bert", head, SENTENCES, **usual | settings)


def test_the_example_and_cut_pairs_score_as_cross_encoder_does(tmp_path):
    job, expected = {"output": tmp_path / "out.csv", "engine": "transformers"}, cross_encoder(SCORER).predict
    estimate = rowmill.check(EXAMPLE, **job).tokens.prompt
    result = rowmill.run(EXAMPLE, progress=False, **job)
    rows = result.to_list()
    pairs = [(row["question"], f"{row['title']}. {row['passage']}") for row in rows]
    assert [row["score"] for row in rows] == pytest.approx(expected(pairs), abs=1e-4)
    assert result.manifest["tokens"]["prompt"] == estimate
    cut = scores(SCORER, PAIRS, truncate=True)
    assert [reply.output.value for reply in cut] == pytest.approx(expected(PAIRS), abs=1e-4)
    assert cut[-1].prompt_tokens == 512


def test_a_pair_that_is_too_long_fails_alone(scorer):
    short, overlong = scores(scorer(), [PAIRS[0], PAIRS[2]])
    assert short.prompt_tokens == 7
    assert str(overlong).startswith("too long: the query with its text has more than the model's 128 tokens")


@pytest.mark.parametrize("place", ["nowhere", "config.json", "saved by the library"])
def test_the_activation_is_the_one_that_the_model_names(scorer, place):
    import torch

    named = {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}
    folder = scorer(**named) if place == "config.json" else scorer()
    if place == "saved by the library":
        loaded, folder = cross_encoder(folder, activation_fn=torch.nn.Identity()), folder.with_name("saved")
        loaded.save(str(folder), create_model_card=False)
    given = [reply.output.value for reply in scores(folder, PAIRS[:2])]
    assert given == pytest.approx(cross_encoder(folder).predict(PAIRS[:2]), abs=1e-5)


def test_a_model_that_would_not_score_as_it_was_trained_to_is_refused(scorer, encoder):
    with pytest.raises(BadJob, match="is a BertModel, which has no head"):
        scores(encoder, [])
    with pytest.raises(BadJob, match="has 2 labels"):
        scores(scorer(num_labels=2), [])
    with pytest.raises(BadJob, match=r"activation mine\.Sigmoid"):
        scores(scorer(sbert_ce_default_activation_function="mine.Sigmoid"), [])
    folder = scorer()
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"default_prompt_name": "query"}))
    with pytest.raises(BadJob, match="a prompt of its own"):
        scores(folder, [])
