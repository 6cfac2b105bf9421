"""A job for each way through the engine, and what the libraries themselves answer to one of its rows.

`test_modes.py` runs every case. A new mode is a model in `seeded.py`, a function here and a line in `CASES`.
"""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from gpu import seeded
from PIL import Image

from support import sounds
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


def pair_score(folder, device):
    from sentence_transformers import CrossEncoder

    encoder = CrossEncoder(str(folder), device=device, local_files_only=True)
    return lambda row: float(encoder.predict([(row["query"], row["text"])])[0])


def image_outputs(folder, device):
    network = transformers.ViTForImageClassification.from_pretrained(folder).to(device)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return network, lambda row: processor(Image.open(io.BytesIO(row["image"])), return_tensors="pt").to(device)


def image_logits(folder, device):
    network, inputs = image_outputs(folder, device)
    return lambda row: network(**inputs(row)).logits[0].tolist()


def class_token(folder, device):
    network, inputs = image_outputs(folder, device)
    return lambda row: network.base_model(**inputs(row)).last_hidden_state[0, 0].tolist()


def transcript(folder, device):
    network = transformers.WhisperForConditionalGeneration.from_pretrained(folder).to(device)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)

    def answer(row):
        inputs = extractor(sounds.samples_of(row["audio"]) / 2**15, sampling_rate=sounds.RATE, return_tensors="pt")
        [tokens] = network.generate(**inputs.to(device), max_new_tokens=MAX_TOKENS)
        return seeded.tokenizer().decode(tokens, skip_special_tokens=True).strip()

    return answer


def tone(hertz, seconds):
    return sounds.wav((9000 * np.sin(2 * np.pi * hertz * np.arange(seconds * sounds.RATE) / sounds.RATE)).astype("i2"))


TEXTS = [{"text": text} for text in seeded.texts(12)]
PICTURES = [{"text": text, "image": picture(colour)} for text in seeded.texts(2) for colour in ("red", "blue", "green")]
PAIRS = [{"query": query, "text": text} for query in seeded.texts(2) for text in seeded.texts(4)]
RECORDINGS = [{"audio": tone(hertz, seconds)} for hertz, seconds in ((200, 28), (900, 20), (3000, 25), (6000, 2))]

GENERATE = {"sampling": {"max_tokens": MAX_TOKENS}}
CHOOSE = {"choices": LABELS}
CLASSIFY, EMBED = {"mode": "classify"}, {"mode": "embed"}
IMAGES = {"image_column": "image"}
ONLY_IMAGES = IMAGES | {"input_column": None}
RERANK = {"mode": "rerank", "query": "{{ query }}"}
TRANSCRIBE = {"mode": "transcribe", "audio_column": "audio", "input_column": None}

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
    "classify-images": Case(
        seeded.image_classifier, image_logits, CLASSIFY | ONLY_IMAGES, PICTURES[:3], "output_logits"
    ),
    "embed-images": Case(seeded.image_classifier, class_token, EMBED | ONLY_IMAGES, PICTURES[:3]),
    "rerank": Case(seeded.reranker, pair_score, RERANK, PAIRS),
    "transcribe": Case(seeded.whisper, transcript, TRANSCRIBE, RECORDINGS, is_text=True),
}
