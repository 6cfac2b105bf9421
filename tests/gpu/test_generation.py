import collections
import functools
import json

import jsonschema
import pytest
import torch
from gpu import seeded
from gpu.cases import MAX_TOKENS, TEXTS, generated, load


@pytest.fixture
def model(saved):
    return saved(seeded.decoder)


@pytest.fixture
def generate(ask, model):
    def rows_of(rows=TEXTS, engine_options=None, output_schema=None, **sampling):
        sampling = {"max_tokens": MAX_TOKENS} | sampling
        return ask(model, rows, engine_options, sampling=sampling, output_schema=output_schema).to_list()

    return rows_of


def outputs(rows):
    return [row["output"] for row in rows]


def test_rows_that_meet_a_stop_string_leave_the_batch_and_the_others_go_on(generate, model, device, batches):
    whole = list(map(generated(model, device), TEXTS))
    stop = whole[0][2:4]
    batches.clear()
    assert outputs(generate(stop=stop)) == [text.partition(stop)[0] for text in whole]
    assert batches[-1].rows < batches[0].rows


def test_the_repetition_penalty_is_that_of_transformers(generate, model, device):
    expected = list(map(generated(model, device, repetition_penalty=3.0), TEXTS))
    assert outputs(generate(repetition_penalty=3.0)) == expected != list(map(generated(model, device), TEXTS))


def test_the_other_penalties_and_min_tokens_give_what_they_give_on_the_cpu(generate):
    run = functools.partial(generate, max_tokens=24, min_tokens=20, presence_penalty=1.0, frequency_penalty=1.0)
    assert run() == run(engine_options={"device": "cpu", "batch_size": 5})


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.5)])
def test_each_token_is_the_likeliest_within_rounding_and_has_its_log_probability(generate, model, dtype, tolerance):
    (network, inputs), tokenizer = load(model, "cpu"), seeded.tokenizer()
    for row in generate(engine_options={"dtype": dtype}, logprobs=0, ignore_eos=True):
        tokens = tokenizer.encode("".join(each["token"] for each in row["output_logprobs"]))
        whole = torch.tensor([inputs(row).input_ids[0].tolist() + tokens[:-1]])
        logprobs = network(whole).logits[0, -MAX_TOKENS:].log_softmax(dim=1)
        reported = [each["logprob"] for each in row["output_logprobs"]]
        assert reported == pytest.approx(logprobs[range(MAX_TOKENS), tokens].tolist(), abs=tolerance)
        assert reported == pytest.approx(logprobs.max(dim=1).values.tolist(), abs=tolerance)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(generate):
    sample = functools.partial(generate, temperature=1.0, top_p=0.95, min_p=0.001, n=2)
    first = outputs(sample(seed=1))
    assert outputs(sample(seed=1, engine_options={"batch_size": 5})) == first
    assert len({text for texts in first + outputs(sample(seed=2)) for text in texts}) > 3.5 * len(TEXTS)


def test_samples_follow_the_models_probabilities(generate, model):
    (network, inputs), tokenizer = load(model, "cpu"), seeded.tokenizer()
    best = network(**inputs(TEXTS[0])).logits[0, -1].topk(4)
    texts = [tokenizer.decode([token], skip_special_tokens=True) for token in best.indices]
    expected = dict(zip(texts, (best.values / 0.7).softmax(dim=0).tolist(), strict=True))
    [samples] = outputs(generate(TEXTS[:1], max_tokens=1, temperature=0.7, top_k=4, n=1000, seed=0))
    shares = {text: count / len(samples) for text, count in collections.Counter(samples).items()}
    assert shares == pytest.approx(expected, abs=0.05)


def test_a_run_leaves_the_random_state_of_torch_as_it_was(generate, device):
    def state():
        return [torch.get_rng_state().tolist(), *([torch.cuda.get_rng_state().tolist()] if device == "cuda" else [])]

    before = state()
    generate(temperature=1.0)
    assert state() == before


def test_answers_follow_the_output_schema_as_they_do_on_the_cpu(generate):
    properties = {"stars": {"type": "integer", "minimum": 1, "maximum": 5}, "code": {"pattern": "^[a-z]{3}$"}}
    properties["code"]["type"] = "string"
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    run = functools.partial(generate, output_schema=schema, max_tokens=64)
    answers = outputs(run())
    for answer in answers:
        jsonschema.validate(answer, schema)
    assert len(set(map(json.dumps, answers))) > 1
    assert answers == outputs(run(engine_options={"device": "cpu", "batch_size": 5}))
