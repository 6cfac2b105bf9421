import numpy as np
import pyarrow as pa
import pytest

from rowmill.store.key_filter import KeyFilter


def keys(count, seed):
    data = np.random.default_rng(seed).bytes(16 * count)
    return pa.Array.from_buffers(pa.binary(16), count, [None, pa.py_buffer(data)]).cast(pa.binary())


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_a_filter_holds_all_of_its_keys_and_none_of_a_million_others(tmp_path, count):
    own = keys(count, seed=1)
    KeyFilter.of([own[: count // 2], own[count // 2 :]], count).save(tmp_path / "filter.npy")
    saved = KeyFilter.load(tmp_path / "filter.npy")
    assert saved.may_hold(own).tolist() == [True] * count
    assert not saved.may_hold(keys(1_000_000, seed=2)).any()


def test_a_filter_with_more_keys_than_room_misses_none():
    own = keys(100_000, seed=1)
    assert KeyFilter.of([own], count=1).may_hold(own).all()
