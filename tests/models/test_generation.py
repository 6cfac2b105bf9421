import json
import shutil

import jsonschema_rs
import pytest
import torch
import transformers

from rowmill.errors import BadJob
from rowmill.store.answers import Answer
from support import models
from support.models import BASE, CHAT, SMALL, SMALL_TOKENIZER, request, save_untrained, texts, tokenizer_of, user

pytestmark = pytest.mark.usefixtures("release_after_module")

PROMPTS = [
    "It",
    "What is the capital of France? Answer in one word.",
    "Summarise this. " + "The mill stood by the river and ground wheat for the whole valley. " * 2,
    "Count from 1 to 30.",
]
BODIES = [{"prompt": prompt} for prompt in PROMPTS]
ONE_BATCH = {"batch_size": 16}
SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["happy", "sad"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["mood", "stars"],
    "additionalProperties": False,
}


def ask(model, bodies, engine_options=None, **fields):
    """Neighbouring tests share a loaded model. On a CPU it computes in float32, as the references do."""
    return models.ask(
        model, bodies, keep_warm=True, engine_options={"device": "cpu"} | (engine_options or {}), **fields
    )


def one_at_a_time(name, prompts, auto_class="AutoModelForCausalLM", **settings):
    """The tokens that transformers' own `generate` gives each prompt alone."""
    network = getattr(transformers, auto_class).from_pretrained(name, dtype="float32")
    answers = []
    for ids in prompts:
        inputs = torch.tensor([ids])
        output = network.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, **settings)
        answers.append(output[0, 1 if network.config.is_encoder_decoder else len(ids) :].tolist())
    return answers


def decoded(answers, name=SMALL_TOKENIZER):
    return [tokenizer_of(name).decode(tokens, skip_special_tokens=True) for tokens in answers]


def encoded(name=SMALL_TOKENIZER):
    return tokenizer_of(name)(PROMPTS)["input_ids"]


@pytest.fixture(scope="module")
def greedy(tiny):
    """What the tiny model says to the first prompt, token by token."""
    return one_at_a_time(tiny, encoded()[:1], max_new_tokens=12)[0]


def with_generation_config(model, tmp_path, **settings):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_batched_chat_answers_equal_those_of_generate_one_at_a_time():
    chats = [user(prompt) for prompt in PROMPTS[1:3]]
    ids = [tokenizer_of(CHAT).apply_chat_template(c["messages"], add_generation_prompt=True).input_ids for c in chats]
    expected = one_at_a_time(CHAT, ids, max_new_tokens=9)
    answers = ask(CHAT, chats, sampling={"max_tokens": 9}, engine_options=ONE_BATCH)
    assert texts(answers) == decoded(expected, CHAT)
    assert [(a.prompt_tokens, a.completion_tokens) for a in answers] == [
        (len(prompt), len(answer)) for prompt, answer in zip(ids, expected, strict=True)
    ]
    assert [a.finish_reason for a in answers] == ["stop" if tokens[-1] == 2 else "length" for tokens in expected]
    assert {a.finish_reason for a in answers} == {"stop", "length"}


def test_a_real_model_is_held_to_the_output_schema():
    chats = [user(f"Review: {text}\nIs the writer happy or sad?") for text in ("I love it!", "I cried all night.")]
    answers = ask(CHAT, chats, output_schema=SCHEMA)
    assert all(jsonschema_rs.is_valid(SCHEMA, json.loads(text)) for text in texts(answers))
    assert [answer.finish_reason for answer in answers] == ["stop", "stop"]


def test_a_base_model_without_a_padding_token_takes_text_and_token_ids():
    expected = decoded(one_at_a_time(BASE, encoded(BASE), max_new_tokens=3), BASE)
    bodies = BODIES + [{"prompt": ids} for ids in encoded(BASE)]
    assert texts(ask(BASE, bodies, sampling={"max_tokens": 3}, engine_options=ONE_BATCH)) == expected * 2


@pytest.mark.parametrize(
    ("family", "auto_class", "settings"),
    [
        ("mistral", "AutoModelForCausalLM", SMALL | {"sliding_window": 8, "num_key_value_heads": 1}),
        ("bloom", "AutoModelForCausalLM", {"hidden_size": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}),
        (
            "t5",
            "AutoModelForSeq2SeqLM",
            {"d_model": 32, "d_ff": 64, "num_layers": 2, "decoder_start_token_id": 0, "initializer_factor": 3.0},
        ),
    ],
)
def test_other_architectures_answer_as_they_do_alone_also_when_rows_end_early(tmp_path, family, auto_class, settings):
    folder = save_untrained(tmp_path, family, auto_class, **settings)
    whole = decoded(one_at_a_time(folder, encoded(), auto_class, max_new_tokens=12))
    stop = whole[1][8:14]
    answers = ask(folder, BODIES, sampling={"max_tokens": 12, "stop": stop}, engine_options=ONE_BATCH)
    assert texts(answers) == [text.partition(stop)[0] for text in whole]
    assert len(set(whole)) > 1


def test_the_repetition_penalty_counts_a_rows_own_tokens(tiny):
    expected = one_at_a_time(tiny, encoded(), max_new_tokens=12, repetition_penalty=0.5)
    assert expected != one_at_a_time(tiny, encoded(), max_new_tokens=12)
    answers = ask(tiny, BODIES, sampling={"max_tokens": 12, "repetition_penalty": 0.5}, engine_options=ONE_BATCH)
    assert texts(answers) == decoded(expected)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_the_other_penalties_count_only_the_answers_tokens(tiny, penalty):
    network, expected = transformers.AutoModelForCausalLM.from_pretrained(tiny), []
    for prompt in encoded():
        expected.append(answer := [])
        for _ in range(12):
            with torch.no_grad():
                logits = network(torch.tensor([prompt + answer])).logits[0, -1]
            for token in set(answer) if penalty == "presence_penalty" else answer:
                logits[token] += 2
            answer.append(int(logits.argmax()))
    assert expected != one_at_a_time(tiny, encoded(), max_new_tokens=12)
    answers = ask(tiny, BODIES, sampling={"max_tokens": 12, penalty: -2}, engine_options=ONE_BATCH)
    assert texts(answers) == decoded(expected)


def test_log_probabilities_are_the_models_own_whatever_the_sampling(tiny, greedy):
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tiny)(
            torch.tensor([encoded()[0] + greedy[:3]])
        ).logits
    expected = logits[0].log_softmax(1).topk(2).values
    sampling = {"max_tokens": 4, "logprobs": 2, "temperature": 0.3, "top_k": 1}
    [sample] = ask(tiny, BODIES, sampling=sampling, engine_options=ONE_BATCH)[0].output
    assert "".join(token.token for token in sample.logprobs) == sample.text
    assert [token.logprob for token in sample.logprobs] == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
    assert [token.top[1][1] for token in sample.logprobs] == pytest.approx(expected[:, 1].tolist(), abs=1e-4)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(tiny):
    sampling = {"max_tokens": 8, "temperature": 1.0, "top_p": 0.9, "n": 3}
    requests = [request(body, seed=1000 * index) for index, body in enumerate([*BODIES, BODIES[0]])]
    together = ask(tiny, requests, sampling=sampling, engine_options=ONE_BATCH)
    alone = ask(tiny, requests[::-1], sampling=sampling, engine_options={"batch_size": 1})
    assert together == alone[::-1]
    assert len(set(texts(together))) == 15
    assert (together[0].prompt_tokens, together[0].completion_tokens) == (1, 24)


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.2}])
def test_samples_follow_the_models_probabilities_among_the_likeliest_tokens(tiny, cut):
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor(encoded()[:1])).logits[0, -1]
    chances, tokens = (logits / 0.4).softmax(0).sort(descending=True)
    counts = {"top_k": 3, "top_p": (chances.cumsum(0) < 0.7).sum() + 1, "min_p": (chances >= 0.2 * chances[0]).sum()}
    [kept] = (int(counts[name]) for name in cut)
    shares = (chances[:kept] / chances[:kept].sum()).tolist()
    expected = dict(zip(decoded(tokens[:kept, None].tolist()), shares, strict=True))
    sampling = {"max_tokens": 1, "temperature": 0.4, "n": 300} | cut
    samples = texts(ask(tiny, [request(BODIES[0], seed=1)], sampling=sampling))
    assert {text: samples.count(text) / 300 for text in set(samples)} == pytest.approx(expected, abs=0.08)


def test_an_answer_ends_before_the_first_stop_string_even_inside_a_token(tiny, greedy):
    text, boundary = decoded([greedy])[0], len(decoded([greedy[:4]])[0])
    stops = [text[-6:], text[boundary - 2 : boundary + 1], "It"]
    [answer] = ask(tiny, BODIES[:1], sampling={"max_tokens": 12, "stop": stops})
    assert (texts([answer]), answer.finish_reason, answer.completion_tokens) == ([text[: boundary - 2]], "stop", 5)


def test_each_sample_has_its_own_finish_reason_and_the_store_gets_one_for_all(tiny):
    sampling = {"max_tokens": 2, "temperature": 1.0, "n": 2}
    [whole] = ask(tiny, [request(BODIES[0], seed=1)], sampling=sampling)
    first, second = texts([whole])
    [cut] = ask(tiny, [request(BODIES[0], seed=1)], sampling=sampling | {"stop": first})
    assert [(sample.text, sample.finish_reason) for sample in cut.output] == [("", "stop"), (second, "length")]
    stored = json.dumps(["", second], separators=(",", ":"), ensure_ascii=False).encode()
    assert Answer.of(cut) == (stored, "length", 1, 4)


def test_a_stop_string_within_min_tokens_does_not_end_the_answer(tiny, greedy):
    sampling = {"max_tokens": 12, "min_tokens": 4, "stop": decoded([greedy[2:4]])}
    assert texts(ask(tiny, BODIES[:1], sampling=sampling)) == decoded([greedy])


def test_the_models_end_token_ends_an_answer_unless_min_tokens_or_ignore_eos_forbid_it(tiny, tmp_path, greedy):
    folder = with_generation_config(tiny, tmp_path, eos_token_id=[2, greedy[3]])
    [ended] = ask(folder, BODIES[:1], sampling={"max_tokens": 12})
    [held] = ask(folder, BODIES[:1], sampling={"max_tokens": 12, "min_tokens": 6})
    [ignored] = ask(folder, BODIES[:1], sampling={"max_tokens": 12, "ignore_eos": True})
    assert (texts([ended]), ended.finish_reason, ended.completion_tokens) == (decoded([greedy[:3]]), "stop", 4)
    assert texts([held]) == decoded(one_at_a_time(folder, encoded()[:1], max_new_tokens=12, min_new_tokens=6))
    assert (texts([ignored]), ignored.finish_reason) == (decoded([greedy]), "length")


@pytest.mark.parametrize("own_loop", [True, False])
def test_the_models_own_sampling_defaults_do_not_leak_in(tiny, tmp_path, monkeypatch, greedy, own_loop):
    monkeypatch.setattr("rowmill.engines.transformers.decoding.can_shrink", lambda network: own_loop)
    defaults = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 0.1, "num_beams": 3, "max_length": 4}
    folder = with_generation_config(tiny, tmp_path, suppress_tokens=greedy[:1], **defaults)
    assert texts(ask(folder, BODIES[:1], sampling={"max_tokens": 12})) == decoded([greedy])


def test_a_bad_prompt_fails_only_its_row(tiny):
    picture = user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}])
    bodies = [
        {"prompt": [5] * 28},
        {"prompt": [5] * 29},
        {"prompt": ""},
        {"prompt": [10**6]},
        picture,
        {"messages": [3]},
    ]
    fits, *failed = ask(tiny, bodies, sampling={"max_tokens": 4}, engine_options={"max_model_len": 32})
    assert fits.prompt_tokens == 28
    assert str(failed[0]).startswith("too long: the prompt has 29 tokens and max_tokens is 4")
    assert [str(error).partition(":")[0] for error in failed[1:]] == ["empty prompt", *["bad prompt"] * 3]


def test_even_an_untrained_model_samples_only_valid_json(tiny):
    requests = [request(body, seed=1000 * index) for index, body in enumerate(BODIES)]
    samples = texts(ask(tiny, requests, output_schema=SCHEMA, sampling={"temperature": 2, "n": 4, "max_tokens": 32}))
    assert all(jsonschema_rs.is_valid(SCHEMA, json.loads(text)) for text in samples)
    assert len(set(samples)) > 3


def test_a_schema_that_cannot_be_enforced_is_refused(tiny):
    with pytest.raises(BadJob, match=r"output_schema cannot be enforced.*uniqueItems"):
        ask(tiny, [], output_schema={"type": "array", "uniqueItems": True}, sampling={"max_tokens": 8})


def test_a_final_assistant_message_is_continued_only_when_the_job_says_so():
    question = user("Count from 1 to 9.")
    begun = {"messages": [*question["messages"], {"role": "assistant", "content": "1, 2, 3, 4,"}]}
    sampling = {"max_tokens": 10}
    continued, answer = texts(ask(CHAT, [begun, question], sampling=sampling, continue_final_message=True))
    new_turn, usual_answer = texts(ask(CHAT, [begun, question], sampling=sampling))
    assert (continued, answer) == (" 5, 6, 7, ", usual_answer)
    assert new_turn != continued


TOOL_TEMPLATE = (
    "{% for m in messages %}{% if 'tool_calls' in m %}call {% for call in m.tool_calls %}"
    "{% for name, value in call.function.arguments | items %}{{ name }}={{ value }};{% endfor %}"
    "{% endfor %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)


def test_a_tool_calls_arguments_reach_the_template_as_a_mapping(tiny, tmp_path):
    def calling(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]}

    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    no_call = {"messages": [{"role": "assistant", "content": "Hello", "tool_calls": None}]}
    bodies = [calling('{"city": "Oslo"}'), calling({"city": "Oslo"}), calling(""), no_call]
    rendered = [{"prompt": text} for text in ("call city=Oslo;", "call city=Oslo;", "call ", "Hello")]
    *replies, broken = ask(folder, [*bodies, *rendered, calling('{"city": ')], sampling={"max_tokens": 4})
    assert [str(reply) for reply in replies[:4]] == [str(reply) for reply in replies[4:]]
    assert str(broken) == "bad prompt: the arguments of its call to weather are not a JSON object."


def test_a_template_that_takes_only_text_gets_the_arguments_as_they_came(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ 'call ' + messages[0].tool_calls[0].function.arguments }}")
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"days":2}'}}]}
    replies = ask(folder, [{"messages": [message]}, {"prompt": 'call {"days":2}'}], sampling={"max_tokens": 4})
    assert str(replies[0]) == str(replies[1])


def test_a_classifier_built_on_a_decoder_is_refused(tmp_path):
    folder = save_untrained(tmp_path, "llama", "AutoModelForSequenceClassification", tie_word_embeddings=True, **SMALL)
    with pytest.raises(BadJob, match="is a LlamaForSequenceClassification and cannot generate text"):
        ask(folder, BODIES, sampling={"max_tokens": 4})
