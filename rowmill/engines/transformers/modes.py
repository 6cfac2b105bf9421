"""The modes that this engine has."""

from typing import NamedTuple

from rowmill.job.settings import CHOOSE


class Mode(NamedTuple):
    runner: str
    """Its `Runner`, by name, since importing one imports torch."""
    takes_messages: bool = False


MODES = {
    "generate": Mode("rowmill.engines.transformers.generation:Generator", takes_messages=True),
    CHOOSE: Mode("rowmill.engines.transformers.choosing:Chooser", takes_messages=True),
    "classify": Mode("rowmill.engines.transformers.encoders:Classifier"),
    "embed": Mode("rowmill.engines.transformers.encoders:Embedder"),
}
