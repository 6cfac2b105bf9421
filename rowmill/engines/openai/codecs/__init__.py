"""How each mode is spoken to OpenAI-compatible servers, vLLM among them. The engine does the sending."""

from rowmill.engines.codec import Codec
from rowmill.engines.openai.codecs.choose import ChooseCodec
from rowmill.engines.openai.codecs.embed import EmbedCodec
from rowmill.engines.openai.codecs.generate import GenerateCodec
from rowmill.engines.openai.codecs.raw import RawCodec
from rowmill.engines.openai.codecs.rerank import RerankCodec
from rowmill.engines.openai.codecs.transcribe import TranscribeCodec
from rowmill.job.settings import CHOOSE

__all__ = ["CODECS", "Codec"]

CODECS: dict[str, type[Codec]] = {
    "generate": GenerateCodec,
    CHOOSE: ChooseCodec,
    "embed": EmbedCodec,
    "rerank": RerankCodec,
    "transcribe": TranscribeCodec,
    "raw": RawCodec,
}
