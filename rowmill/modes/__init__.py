"""The kinds of job. A new one is a file here and a line in the table."""

from rowmill._util.imports import load
from rowmill.job.settings import CHOOSE
from rowmill.modes.base import Mode, PlainRequests, RenderedRequest

__all__ = ["Mode", "PlainRequests", "RenderedRequest", "mode_class"]

MODES = {
    "generate": "rowmill.modes.generate:Generate",
    "classify": "rowmill.modes.encode:Classify",
    "embed": "rowmill.modes.encode:Embed",
    "rerank": "rowmill.modes.rerank:Rerank",
    "transcribe": "rowmill.modes.transcribe:Transcribe",
    "predict": "rowmill.modes.predict:Predict",
    "raw": "rowmill.modes.raw:Raw",
}
_KINDS = MODES | {CHOOSE: "rowmill.modes.choose:Choose"}
# Where an engine takes other requests in a mode than the rest do.
_ON_ENGINES = {("predict", "python"): "rowmill.modes.function:Function"}


def mode_class(kind: str, engine: str | None = None) -> type[Mode]:
    """See `RequestSettings.kind`."""
    return load(_ON_ENGINES.get((kind, str(engine))) or _KINDS[kind])
