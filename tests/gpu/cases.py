"""A job for each way through the engine, and what the libraries themselves answer to one of its rows.

`test_modes.py` runs every case. A new mode is a model in `seeded.py`, a function here and a line in `CASES`.
"""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from gpu import seeded
from PIL import Image

from support.pictures import picture

MAX_TOKENS = 8
LABELS = ["1", "2", "3"]


class Case(NamedTuple):
    model: Callable
    """Saves the model in a folder."""
    reference: Callable
    """Takes that folder and a device, and returns a function from one row to its answer."""
    fields: dict[str, Any]
    rows: list[dict[str, Any]]
    column: str = "output"
    """Holds text, which must be equal, or numbers, which must be close."""
    is_text: bool = False


def load(folder, device):
    """The model as the class that saved it, and a function from a row to its inputs."""
    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures
    network = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32).to(device)
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(row):
        if "image" not in row:
            return processor(row["text"], return_tensors="pt").to(device)
        image = Image.open(io.BytesIO(row["image"]))
        return processor(text=seeded.IMAGE + row["text"], images=image, return_tensors="pt").to(device)

    return network, inputs


def generated(folder, device, **settings):
    (network, inputs), tokenizer = load(folder, device), seeded.tokenizer()

    def answer(row):
        prompt = inputs(row)
        [tokens] = network.generate(**prompt, max_new_tokens=MAX_TOKENS, do_sample=False, **settings)
        start = 0 if network.config.is_encoder_decoder else prompt.input_ids.shape[1]
        return tokenizer.decode(tokens[start:], skip_special_tokens=True)

    return answer


def label_probabilities(folder, device):
    """A label counts with and without a space before it."""
    (network, inputs), tokenizer = load(folder, device), seeded.tokenizer()
    labels, [space] = tokenizer.convert_tokens_to_ids(LABELS), tokenizer.encode(" ")

    def answer(row):
        first, second = network(**inputs(row | {"text": row["text"] + " "})).logits[0, -2:].softmax(dim=1)
        shares = first[labels] + first[space] * second[labels]
        return (shares / shares.sum()).tolist()

    return answer


def logits(folder, device):
    network, inputs = load(folder, device)
    return lambda row: network(**inputs(row)).logits[0].tolist()


def mean_of_tokens(folder, device):
    network, inputs = load(folder, device)
    return lambda row: network(**inputs(row)).last_hidden_state[0].mean(dim=0).tolist()


def last_token(folder, device):
    network, inputs = load(folder, device)
    return lambda row: network.base_model(**inputs(row)).last_hidden_state[0, -1].tolist()


def sentence_vector(folder, device):
    from sentence_transformers import SentenceTransformer

    pipeline = SentenceTransformer(str(folder), device=device, local_files_only=True)
    return lambda row: pipeline.encode(row["text"]).tolist()


TEXTS = [{"text": text} for text in seeded.texts(12)]
PICTURES = [{"text": text, "image": picture(colour)} for text in seeded.texts(2) for colour in ("red", "blue", "green")]

GENERATE = {"sampling": {"max_tokens": MAX_TOKENS}}
CHOOSE = {"choices": LABELS}
CLASSIFY, EMBED = {"mode": "classify"}, {"mode": "embed"}
IMAGES = {"image_column": "image"}

# A mode's plain case has its name, and the others add a hyphen and what sets them apart.
CASES = {
    "generate": Case(seeded.decoder, generated, GENERATE, TEXTS, is_text=True),
    "generate-encoder-decoder": Case(seeded.encoder_decoder, generated, GENERATE, TEXTS, is_text=True),
    "generate-images": Case(seeded.vision_decoder, generated, GENERATE | IMAGES, PICTURES, is_text=True),
    "choices": Case(seeded.decoder, label_probabilities, CHOOSE, TEXTS, "output_probabilities"),
    "choices-images": Case(
        seeded.vision_decoder, label_probabilities, CHOOSE | IMAGES, PICTURES, "output_probabilities"
    ),
    "classify": Case(seeded.classifier, logits, CLASSIFY, TEXTS, "output_logits"),
    "embed": Case(seeded.encoder, mean_of_tokens, EMBED, TEXTS),
    "embed-decoder": Case(seeded.decoder, last_token, EMBED, TEXTS),
    "embed-sentence-transformers": Case(seeded.sentence_encoder, sentence_vector, EMBED, TEXTS),
}
