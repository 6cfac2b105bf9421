"""Advice on a template that wastes the engine's prefix cache."""

from typing import Any

from rowmill.modes.template import Template

_LONG_SHARED_CHARACTERS = 200


def prefix_advice(prompt: str, rows: list[list[Any]]) -> str | None:
    """Says when a part that varies comes before a long part that rows share. `rows` hold the template's values."""
    template = Template(prompt)
    marked = template.outline()
    distinct = [len({str(row[column]) for row in rows}) for column in range(len(template.names))]
    sizes = [sum(len(str(row[column] or "")) for row in rows) / len(rows) for column in range(len(template.names))]
    shared = [count <= len(rows) * 0.75 for count in distinct]
    varying = next((part for part in marked if isinstance(part, int) and not shared[part]), None)
    if varying is None:
        return None
    after = marked[marked.index(varying) + 1 :]
    weights = {part: len(part) if isinstance(part, str) else sizes[part] * shared[part] for part in after}
    lost = sum(weights[part] for part in after)
    if lost < _LONG_SHARED_CHARACTERS:
        return None
    heaviest = max(weights, key=lambda part: weights[part])
    what = "fixed text" if isinstance(heaviest, str) else f"{{{{ {template.names[heaviest]} }}}}"
    return (
        f"The prompt puts {{{{ {template.names[varying]} }}}}, which varies, before about {lost:,.0f} characters that "
        f"rows share ({what}). The prefix cache cannot reuse those: put the shared part first."
    )
