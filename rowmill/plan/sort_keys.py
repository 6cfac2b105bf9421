"""Short sort keys under which bodies that share a start are neighbours. A sort's time grows with its keys' length."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# A body with no shared bytes left out starts with its format's own text, so more of it is kept.
_HEAD, _HEAD_OF_WHOLE_BODY = 24, 320
# About half of a KV cache block.
_BLOCK = 32
# Past the near blocks, one digest stands for many.
_NEAR_BLOCKS, _BLOCKS_PER_FAR_DIGEST = 1024, 128
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)


def sort_keys(data: bytes, sizes: NDArray[np.int64], shared_bytes: int | NDArray[np.int64]) -> pa.Array:
    """For each body in `data`, past its shared bytes: its head as it is, and two bytes for each whole block after."""
    ends = np.cumsum(sizes)
    starts = np.minimum(ends - sizes + shared_bytes, ends)
    head_ends = np.minimum(starts + np.where(shared_bytes, _HEAD, _HEAD_OF_WHOLE_BODY), ends)
    heads = _binary(data, np.column_stack([starts, head_ends]).ravel())[::2]
    blocks = (ends - head_ends) // _BLOCK
    if not blocks.any():
        return heads
    first_blocks = np.concatenate([[0], np.cumsum(blocks)])
    numbers = np.arange(first_blocks[-1]) - np.repeat(first_blocks[:-1], blocks)
    block_at_each_byte = np.ndarray(len(data) - _BLOCK + 1, f"V{_BLOCK}", data, strides=1)
    words = block_at_each_byte[np.repeat(head_ends, blocks) + _BLOCK * numbers].view("<u8")
    hashes = words.reshape(-1, len(_MULTIPLIERS)) @ _MULTIPLIERS
    if blocks.max() > _NEAR_BLOCKS:
        kept = np.flatnonzero((numbers < _NEAR_BLOCKS) | (numbers % _BLOCKS_PER_FAR_DIGEST == 0))
        hashes, first_blocks = np.add.reduceat(hashes, kept), np.searchsorted(kept, first_blocks)
    digests = _binary((hashes >> 48).astype("<u2").tobytes(), 2 * first_blocks)
    return pc.binary_join_element_wise(heads, digests, pa.scalar(b"", heads.type))


def _binary(data: bytes, offsets: NDArray[np.int64]) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
