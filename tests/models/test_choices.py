import numpy as np
import pytest
import torch
import transformers

import rowmill
from rowmill.errors import BadJob
from support import models
from support.labels import NEWS, QUESTION, SHARING_A_START, TOPICS, items, plain_probabilities
from support.models import BASE, CHAT, SENTENCES, SMALL, SMALL_TOKENIZER, save_untrained, tokenizer_of, user

pytestmark = pytest.mark.usefixtures("release_after_module")

T5 = "google/flan-t5-small"


def choose(model, bodies, labels):
    return models.ask(model, bodies, keep_warm=True, choices=labels, engine_options={"device": "cpu"})


def assert_equal(replies, labels, expected, tolerance):
    np.testing.assert_allclose([reply.output.probabilities for reply in replies], expected, atol=tolerance)
    assert [reply.output.label for reply in replies] == [labels[best] for best in expected.argmax(axis=1)]


# A branch of a shared start that holds under a thousandth is not followed.
@pytest.mark.parametrize(("labels", "tolerance"), [(TOPICS, 1e-4), (SHARING_A_START, 1e-3)])
def test_a_chat_models_probabilities_equal_plain_transformers(labels, tolerance):
    chats = [user(QUESTION.format(text, ", ".join(labels))) for text in NEWS]
    ids = [tokenizer_of(CHAT).apply_chat_template(c["messages"], add_generation_prompt=True).input_ids for c in chats]
    assert_equal(choose(CHAT, chats, labels), labels, plain_probabilities(CHAT, ids, labels), tolerance)


@pytest.mark.parametrize("labels", [TOPICS, SHARING_A_START])
def test_an_encoder_decoders_probabilities_equal_plain_transformers(labels):
    prompts = [QUESTION.format(text, ", ".join(labels)) for text in NEWS]
    expected = plain_probabilities(T5, tokenizer_of(T5)(prompts).input_ids, labels, "AutoModelForSeq2SeqLM")
    assert_equal(choose(T5, [{"prompt": prompt} for prompt in prompts], labels), labels, expected, 1e-3)


@pytest.mark.parametrize("labels", [["paris", "berlin"], [" Paris", " Berlin"], ["Paris", "Berlin"]])
def test_a_label_counts_with_a_leading_space_and_a_capital(labels):
    prompts = [
        f"Rome is in Italy. {city} is in Europe. The name of that second city is" for city in ("Paris", "Berlin")
    ]
    replies = choose(BASE, [{"prompt": prompt} for prompt in prompts], labels)
    assert_equal(
        replies, labels, plain_probabilities(BASE, tokenizer_of(BASE)(prompts).input_ids, ["Paris", "Berlin"]), 1e-3
    )
    assert [reply.output.label for reply in replies] == labels


def test_a_label_that_the_tokenizer_cannot_write_is_refused():
    with pytest.raises(BadJob, match="choices: the model's tokenizer has no tokens for 好"):
        choose(T5, [{"prompt": "Hi"}], ["好", "bad"])


def test_labels_that_differ_in_their_first_token_take_one_pass(tiny, before_each_pass):
    before_each_pass((passes := []).append)
    replies = choose(tiny, [{"prompt": "It is"}], ["good", "not"])
    assert (len(passes), replies[0].completion_tokens) == (1, 1)


def test_a_label_that_starts_another_has_what_does_not_go_on(tiny):
    tokenizer, network = tokenizer_of(SMALL_TOKENIZER), transformers.AutoModelForCausalLM.from_pretrained(tiny)
    prompt = tokenizer("It is").input_ids

    def chance(text):
        ids = tokenizer(text).input_ids
        with torch.no_grad():
            chances = network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 :].softmax(1)
        return float(chances[range(len(ids)), ids].prod())

    one, ten, two = (chance(text) + chance(f" {text}") for text in ("1", "10", "2"))
    [reply] = choose(tiny, [{"prompt": "It is"}], [1, 2, 10])
    np.testing.assert_allclose(reply.output.probabilities, np.array([one - ten, two, ten]) / (one + two), atol=1e-3)


@pytest.mark.parametrize("mode", ["embed", "classify"])
def test_a_cascade_loads_each_model_once_and_none_for_a_rerun(tiny, encoder, tmp_path, monkeypatch, mode):
    if mode == "classify":
        encoder = save_untrained(tmp_path / "head", "bert", "AutoModelForSequenceClassification", SENTENCES, **SMALL)
    loaded, load = [], transformers.PreTrainedModel.from_pretrained.__func__
    noting = classmethod(
        lambda cls, name, *args, **options: loaded.append(str(name)) or load(cls, name, *args, **options)
    )
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", noting)
    job = {"input": items(range(1400)), "model": tiny, "engine": "transformers", "prompt": "{{ text }}", "chat": False}
    job |= {"choices": ["good", "not"], "cascade": {"model": encoder, "mode": mode}, "store": tmp_path / "store"}
    first, second = (rowmill.run(**job, progress=False) for _ in range(2))
    assert loaded == [str(encoder), str(tiny)]
    assert first.manifest["cascades"]["output"]["calibration_rows"] == 300
    assert first.to_arrow() == second.to_arrow()
