"""Whether a speech model knows the job's `language`."""

from collections.abc import Mapping
from typing import Any

from rowmill.errors import BadJob


def refuse_unknown_language(model: str, language: str | None, generation_config: Mapping[str, Any]) -> None:
    """Raises BadJob. Only Whisper's family says which it has."""
    known = sorted(token.strip("<|>") for token in generation_config.get("lang_to_id") or ())
    if generation_config.get("is_multilingual") is False:
        known = ["en"]
    if language and known and language not in known:
        raise BadJob(f"language: {model} does not know {language}. Use another model, or one of: {', '.join(known)}.")
