"""Tells a run's keys from the others in a store, in bounded memory."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

KEY_BYTES = 16
_WORDS_PER_KEY = 256
_MOST_WORDS = 1 << 23


def key_bytes(keys: pa.Array) -> memoryview:
    """The keys, one after another. Raises ArrowInvalid if one has another length."""
    fixed = keys.cast(pa.binary(KEY_BYTES))
    return memoryview(fixed.buffers()[1] or b"")[KEY_BYTES * fixed.offset :][: KEY_BYTES * len(fixed)]


class KeyFilter:
    """A blocked Bloom filter. A key is a hash already, so its first half picks a word, and its second half the bits.

    It never misses one of its keys. It lets through about 1 in 10^9 of the others while it has up to 30,000, 1 in
    10^5 when it has a million, and more beyond that.
    """

    def __init__(self, words: NDArray[np.uint64]) -> None:
        self._words = words

    @classmethod
    def of(cls, keys: Iterable[pa.Array], count: int) -> "KeyFilter":
        made = cls(np.zeros(min(_MOST_WORDS, 1 << (count * _WORDS_PER_KEY).bit_length()), np.uint64))
        for some in keys:
            np.bitwise_or.at(made._words, *made._places_and_bits(some))
        return made

    @classmethod
    def load(cls, path: Path) -> "KeyFilter":
        return cls(np.load(path, mmap_mode="r"))

    def save(self, path: Path) -> None:
        np.save(path, self._words)

    def may_hold(self, keys: pa.Array) -> NDArray[np.bool_]:
        places, bits = self._places_and_bits(keys)
        return self._words.take(places) & bits == bits

    def _places_and_bits(self, keys: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        halves = np.frombuffer(key_bytes(keys), "<u8")
        return halves[0::2].view("<i8") & (len(self._words) - 1), halves[1::2]
