"""Plots as inline SVG. Only numbers and Rowmill's own words go into them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

_WIDTH, _HEIGHT = 480, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 464, 10, 160
_MOST_STEPS = 60


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    svg: str


def throughput(timeline: Sequence[Sequence[float]]) -> Iterator[Plot]:
    """From points of seconds, requests done and tokens."""
    if not timeline or not timeline[-1][0] or not timeline[-1][1]:
        return
    seconds, requests, _ = timeline[-1]
    # Steps that are short next to one request would show only the noise of single answers.
    steps = max(1, min(_MOST_STEPS, int(requests) // 8))
    points: list[Sequence[float]] = [(0, 0, 0)]
    for point in timeline:
        if min(point[0] - points[-1][0], 2 * (seconds - point[0])) >= seconds / steps:
            points.append(point)
    points.append(timeline[-1])
    unit, scale = ("hours", 3600) if seconds > 3 * 3600 else ("minutes", 60) if seconds > 180 else ("seconds", 1)
    for index, noun in ((1, "Requests"), (2, "Tokens")):
        if total := timeline[-1][index]:
            bars = [(a[0] / scale, b[0] / scale, (b[index] - a[index]) / (b[0] - a[0])) for a, b in pairwise(points)]
            title = f"{noun} a second"
            svg = _chart(title, bars, f"{unit} since the engine was ready", whole=False)
            yield Plot(title, f"{_number(total / seconds)} on average", svg)


def token_lengths(side: str, histogram: dict[str, Any]) -> Plot:
    least, width = histogram["least"], histogram["width"]
    edges = [least - 0.5 + width * step for step in range(len(histogram["counts"]) + 1)]
    bars = [(*span, rows) for span, rows in zip(pairwise(edges), histogram["counts"], strict=True)]
    title = f"Rows by {'prompt' if side == 'prompt' else 'answer'} length"
    note = f"median {histogram['median']:,} tokens, longest {histogram['most']:,}"
    return Plot(title, note, _chart(title, bars, "tokens", whole=True))


def scores(bins: Sequence[tuple[float, float, float]]) -> str:
    return _chart("Rows by value", bins, "value", whole=False)


def _chart(title: str, bars: Sequence[tuple[float, float, float]], label: str, *, whole: bool) -> str:
    """Each bar is its start, its end and its height. `whole` means that both axes count things."""
    margin = max(0, 6 - len(bars) // 2) if whole else 0
    first, last = max(-0.5, bars[0][0] - margin) if whole else bars[0][0], bars[-1][1] + margin
    highest = max(bar[2] for bar in bars)
    rise = _step(highest / 4, whole)
    top = rise * math.ceil(highest / rise)
    x, y = _scale(first, last, _LEFT, _RIGHT), _scale(0, top, _BOTTOM, _TOP)
    parts = []
    for tick in _ticks(0, top, rise):
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{_number(tick)}</text>')
    for tick in _ticks(first, last, _step((last - first) / 6, whole)):
        parts.append(f'<text x="{x(tick)}" y="{_BOTTOM + 16}" text-anchor="middle">{_number(tick)}</text>')
    for start, end, height in bars:
        if height:
            size = max(1.5, _BOTTOM - y(height))  # One long row among millions must still show.
            box = f'x="{x(start)}" y="{_BOTTOM - size:.1f}" width="{max(1, x(end) - x(start) - 1):.1f}"'
            parts.append(f'<rect {box} height="{size:.1f}"><title>{_number(height)}</title></rect>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 6}" text-anchor="middle">{label}</text>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'


def _scale(low: float, high: float, start: int, end: int) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _step(least: float, whole: bool) -> float:
    """The smallest 1, 2 or 5 times a power of ten that is no less."""
    least = max(least, 1) if whole else least
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _ticks(low: float, high: float, step: float) -> list[float]:
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _number(value: float) -> str:
    if value < 0:
        return f"-{_number(-value)}"
    if value >= 100_000:
        return f"{value / 1e6:.3g}M" if value >= 999_500 else f"{value / 1e3:.0f}k"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
