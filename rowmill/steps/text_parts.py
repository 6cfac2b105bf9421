"""Cuts a text into parts of at most so many tokens, where it has its strongest break."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from pathlib import Path
from zlib import crc32

TokenStarts = Callable[[str], list[int]]
"""Where each of a text's tokens starts, in characters."""

# From the strongest: a paragraph's end, a line's, a sentence's, and a word's.
_BREAKS = [re.compile(one) for one in (r"\n[^\S\n]*\n", r"\n", r"""[.!?]["'”’)]*\s|[。！？]""", r"\s")]
_WORD_START = re.compile(r"(?<=\s)\S")
_TEXT = re.compile(r"\S")
_ESTIMATED_TOKEN = re.compile(r"[A-Za-z]{1,6}|[0-9]{1,3}|[\u00c0-\u052f]{1,2}|\n+|\S")
_USUAL_CHARACTERS_A_TOKEN = 6
_DECIDING_CHARACTERS = 32


def tokenizer_starts(file: Path) -> TokenStarts:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: [start for start, _ in tokenizer.encode(text, add_special_tokens=False).offsets]


def estimated_starts(text: str) -> list[int]:
    """For a model whose tokenizer is not known. Parts are in keys, so a change here bills its users again."""
    return [token.start() for token in _ESTIMATED_TOKEN.finditer(text)]


def split_text(text: str, size: int, overlap: int, token_starts: TokenStarts) -> Iterator[str]:
    """Only the white space between parts is lost. A character that takes more than `size` tokens is a part."""
    start = covered = 0
    while first := _TEXT.search(text, start):
        start = first.start()
        window, starts = _window(text, start, size, token_starts)
        end = len(window) if len(starts) <= size else _best_end(window, starts, size, overlap)
        part = window[:end].rstrip()
        # Alone, the end of a part can take more tokens than it did with the text after it.
        while end < len(window) and len(part) > 1 and len(token_starts(part)) > size:
            part = part[:-1].rstrip()
        if start + len(part) > covered:
            yield part
            covered = start + len(part)
        if not _TEXT.search(text, covered):
            return
        start += _next_start(part, starts, overlap)


def _window(text: str, start: int, size: int, token_starts: TokenStarts) -> tuple[str, list[int]]:
    """The rest of the text, or enough of it: the tokens of a whole book would take far more memory than its text."""
    length = (size + 1) * _USUAL_CHARACTERS_A_TOKEN
    while True:
        window = text[start : start + length]
        if start + length >= len(text):
            return window.rstrip(), token_starts(window.rstrip())
        if len(starts := token_starts(window)) > size + 1:
            return window, starts
        length *= 2


def _best_end(window: str, starts: list[int], size: int, overlap: int) -> int:
    """In the later half of what the part may add to the one before.

    Of equal breaks, the text before each decides, and not its distance from the start. So after an edit the parts soon
    end where they did before, and have their stored answers. Taking the last would move every later part.
    """
    least, most = starts[(size + overlap) // 2], starts[size]
    for pattern in _BREAKS:
        # The space that ends a part may be the start of the next token.
        ends = [found.end() for found in pattern.finditer(window, least, most + 1)]
        if ends and len(window[: ends[-1]].rstrip()) > most:
            ends.pop()
        if ends:
            return min(reversed(ends), key=lambda end: crc32(window[max(0, end - _DECIDING_CHARACTERS) : end].encode()))
    return max(1, most)


def _next_start(part: str, starts: list[int], overlap: int) -> int:
    """Where in the part the next one starts: at a word, if there is one among the tokens that it may repeat."""
    tokens = bisect_left(starts, len(part))
    if not overlap or tokens <= overlap:
        return len(part)
    start = max(1, starts[tokens - overlap])
    return word.start() if (word := _WORD_START.search(part, start)) else start
