"""What the tests of `choices` and `cascade` share: a reference for the probabilities, and made-up models."""

import math
import re

import numpy as np
from aiohttp import web

from support.server import prompt_of

TOPICS = ["World", "Sports", "Business", "Science"]
SHARING_A_START = ["very good", "very bad", "neutral"]
QUESTION = "{}\n\nAnswer with one of: {}."
NEWS = ["Shares fell as the bank cut its profit forecast.", "She won the final in straight sets, and it was very good."]


def plain_probabilities(name, prompts, labels, auto_class="AutoModelForCausalLM"):
    """By plain transformers, one sequence at a time. Each spelling counts up to the token that only its label has."""
    import torch
    import transformers

    network = getattr(transformers, auto_class).from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def spelt(label):
        texts = {space + word for word in (label, label.lower(), label.capitalize()) for space in ("", " ")}
        return {tuple(tokenizer(text, add_special_tokens=False).input_ids) for text in texts}

    def telling_starts(label):
        others = {
            path[: n + 1] for other in labels if other != label for path in spelt(other) for n in range(len(path))
        }
        return {next(path[: n + 1] for n in range(len(path)) if path[: n + 1] not in others) for path in spelt(label)}

    def next_token(prompt, written):
        if network.config.is_encoder_decoder:
            start = [network.config.decoder_start_token_id, *written]
            inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([start])}
        else:
            inputs = {"input_ids": torch.tensor([[*prompt, *written]])}
        with torch.no_grad():
            return network(**inputs).logits[0, -1].double().softmax(0)

    rows, starts = [], [telling_starts(label) for label in labels]
    for prompt in prompts:
        after = {path[:n] for paths in starts for path in paths for n in range(len(path))}
        chances = {written: next_token(prompt, written) for written in after}
        masses = [
            sum(math.prod(float(chances[path[:n]][token]) for n, token in enumerate(path)) for path in paths)
            for paths in starts
        ]
        rows.append(np.array(masses) / sum(masses))
    return np.array(rows)


def listing(*positions):
    """A chat reply with each position's top tokens and their probabilities. It writes the first of each."""
    content = []
    for chances in positions:
        top = [{"token": token, "logprob": math.log(chance)} for token, chance in chances.items()]
        content.append(top[0] | {"top_logprobs": top})
    text = "".join(entry["token"] for entry in content)
    choice = {"message": {"content": text}, "finish_reason": "length", "logprobs": {"content": content}}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": len(content)}})


class Models:
    """A fake server's `fault`. Each `item N` has hidden scores, and the model `main` gives it their highest's topic.

    The other models see the scores through noise, as an embedding or as a language model's probabilities.
    """

    def __init__(self, noise=0.15, shift=(0, 0, 0, 0), items=3000):
        random = np.random.default_rng(0)
        self.scores = random.normal(size=(items, 4)) + shift
        self.seen = self.scores + noise * random.normal(size=(items, 4))
        self.labels = [TOPICS[best] for best in self.scores.argmax(axis=1)]

    def __call__(self, body):
        item = item_of(body)
        if "input" in body:
            return web.json_response({"data": [{"embedding": self.seen[item or 0].tolist()}]})
        if item is None:
            return listing({"OK": 1.0})
        chances = np.exp(3 * (self.scores if body["model"] == "main" else self.seen)[item])
        return listing({TOPICS[at]: chances[at] / chances.sum() for at in np.argsort(-chances)})


def item_of(body):
    found = re.search(r"item (\d+)", body.get("input") or prompt_of(body))
    return int(found[1]) if found else None


def items(numbers):
    return [{"id": int(number), "text": f"item {number}"} for number in numbers]
