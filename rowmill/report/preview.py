"""What `rowmill check` finds, as an object and as lines for people."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rowmill._util.humanize import count
from rowmill.validation import CheckResult, Verdict

_SHOWN_CHARACTERS = 600
# Row text must not be able to steer the terminal.
_CONTROL = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class ShownRequest(NamedTuple):
    place: str
    parts: list[tuple[str, str]]
    """Each one's label, such as `system` or `user`, and its text."""


@dataclass(frozen=True)
class TokenEstimate:
    """Of the requests that the store lacks."""

    prompt: int
    most_completion: int
    longest_prompt: int
    too_long: int
    first_too_long: list[tuple[str, int]]
    """Each one's place and tokens."""
    _context: int | None
    _reserved: int
    _truncates: bool


@dataclass(frozen=True, repr=False)
class Preview:
    """docs/python.md describes the attributes."""

    rows: int
    requests: int
    stored: int
    to_ask: int
    empty: int
    invalid: int
    prompts: list[ShownRequest]
    checks: list[CheckResult]
    tokens: TokenEstimate | None
    advice: str | None
    output: str | None
    _engine: str
    _plan: str
    _prices: tuple[float | None, float | None]

    @property
    def cost(self) -> float | None:
        """The most that a run would cost. None without prices, or when the tokens cannot be counted."""
        if self._prices == (None, None) or (self.to_ask and not self.tokens):
            return None
        return sum(self._costs())

    def __repr__(self) -> str:
        return "\n".join(self._lines()).translate(_CONTROL).encode(errors="replace").decode()

    def _costs(self) -> tuple[float, float]:
        price_in, price_out = (price or 0 for price in self._prices)
        if self.tokens is None:
            return 0.0, 0.0
        return self.tokens.prompt * price_in / 1e6, self.tokens.most_completion * price_out / 1e6

    def _lines(self) -> Iterator[str]:
        yield self._engine
        for request in self.prompts:
            yield f"\n{request.place}"
            for label, text in request.parts:
                yield f"  {label}: {_shortened(text)}".replace("\n", "\n    ")
        yield ""
        if self.checks:
            yield f"Input checks: {sum(result.passed for result in self.checks)} of {len(self.checks)} passed."
        if broken := Verdict(tuple(self.checks)).describe():
            yield broken
        yield self._plan
        yield f"{count(self.requests, 'distinct request')}, {count(self.stored, 'stored answer')}."
        if self.to_ask:
            yield from self._token_lines()
        if self.advice:
            yield self.advice
        yield f"Ready to run. The output goes to {self.output}." if self.output else "Ready to run."

    def _token_lines(self) -> Iterator[str]:
        tokens, has_prices = self.tokens, self._prices != (None, None)
        if tokens is None:
            what = "Tokens and cost" if has_prices else "Tokens"
            yield f"{what}: not estimated, since there is no tokenizer for this job."
            return
        out = f", at most {tokens.most_completion:,} out" if tokens._reserved else ""
        yield f"Tokens: about {tokens.prompt:,} in (the longest prompt has {tokens.longest_prompt:,}){out}."
        if has_prices:
            cost_in, cost_out = self._costs()
            yield f"Cost: at most {cost_in + cost_out:,.4f} ({cost_in:,.4f} in, up to {cost_out:,.4f} out)."
        if tokens.too_long:
            requests = count(tokens.too_long, "request")
            beside = f" beside max_tokens ({tokens._reserved:,})" if tokens._reserved else ""
            fate = "be cut" if tokens._truncates else "fail"
            yield f"{requests} will not fit the context of {tokens._context:,}{beside}, and {fate}:"
            for place, length in tokens.first_too_long:
                yield f"  {place}: {length:,} tokens"


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
