"""Values that are written out in YAML or JSON: a job file, and what a form's box or a flag holds."""

import textwrap
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read the labels `yes` and `no` as booleans, and keep only the last of two equal keys."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_yaml_bool(self, node: Any) -> Any:
        return {"true": True, "false": False}.get(node.value.lower(), node.value)


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_yaml_bool)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def parse_typed(text: str, remedy: str) -> Any:
    """Raises ValueError."""
    try:
        return parse_yaml(textwrap.dedent(text))
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid JSON or YAML: {getattr(error, 'problem', error)}. {remedy}") from None


def as_mappings(given: Any, example: str) -> list[dict[str, Any]]:
    """One mapping or several, each perhaps as text. Raises ValueError."""
    remedy = f"Write each as {example}."
    if isinstance(given, str):
        given = parse_typed(given, remedy) or []
    mappings = []
    for number, one in enumerate(given if isinstance(given, list | tuple) else [given], 1):
        parsed = parse_typed(one, remedy) if isinstance(one, str) else one
        if not isinstance(parsed, dict):
            raise ValueError(f"number {number} has no fields. {remedy}")
        mappings.append(parsed)
    return mappings
