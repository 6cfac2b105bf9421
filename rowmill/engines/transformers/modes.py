"""The modes that this engine has."""

from typing import NamedTuple

from rowmill.job.settings import CHOOSE, RequestSettings


class Mode(NamedTuple):
    runner: str
    """Its `Runner`, by name, since importing one imports torch."""
    takes_messages: bool = False
    image_runner: str | None = None
    """Takes the place of `runner` in a job with images."""


MODES = {
    "generate": Mode("rowmill.engines.transformers.generation:Generator", takes_messages=True),
    CHOOSE: Mode("rowmill.engines.transformers.choosing:Chooser", takes_messages=True),
    "classify": Mode(
        "rowmill.engines.transformers.encoders:Classifier",
        image_runner="rowmill.engines.transformers.image_encoders:ImageClassifier",
    ),
    "embed": Mode(
        "rowmill.engines.transformers.encoders:Embedder",
        image_runner="rowmill.engines.transformers.image_encoders:ImageEmbedder",
    ),
    "rerank": Mode("rowmill.engines.transformers.reranker:Reranker"),
    "transcribe": Mode("rowmill.engines.transformers.transcribers:Transcriber"),
}


def runner_for(requests: RequestSettings) -> str:
    mode = MODES[requests.kind]
    return mode.image_runner if requests.has_images and mode.image_runner else mode.runner
