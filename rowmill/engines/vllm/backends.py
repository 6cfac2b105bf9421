"""Which of vLLM's backends holds answers to `output_schema`.

Left free to choose, a small model can write white space until max_tokens. vLLM forbids it only for a backend that is
named when it starts, and then tries no other. So Rowmill tries them in turn.
"""

import json
from importlib.util import find_spec
from typing import Any

OPTION = "structured_outputs_config"
# Guidance stays first: stored answers were written under it, and the backend is not in their keys.
GUIDANCE = {"backend": "guidance", "disable_any_whitespace": True}
_OTHERS: list[dict[str, Any]] = [{"backend": "xgrammar", "disable_any_whitespace": True}, {"backend": "auto"}]


def backends_for(schema: dict[str, Any], has_tools: bool) -> list[dict[str, Any]]:
    """Values for `OPTION`, best first. Each that vLLM refuses costs a start, so one that is sure to be is left out."""
    if has_tools:  # Guidance refuses the grammar that vLLM makes for a call.
        return _OTHERS
    if find_spec("llguidance"):  # It comes with vLLM, unless that has an environment of its own.
        from llguidance import LLMatcher

        if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema))):
            return _OTHERS
    return [GUIDANCE, *_OTHERS]


def trial_body(schema: dict[str, Any]) -> bytes:
    """A completion that only the schema or the tokenizer can make vLLM refuse."""
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return json.dumps({"prompt": "JSON:", "max_tokens": 1, "response_format": response_format}).encode()
