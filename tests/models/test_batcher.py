import asyncio

import pytest

from rowmill.engines.batcher import Batcher
from rowmill.errors import EngineDown, RetryLater, RowError, Throttled, Unreachable


def submit_all(items, fault=lambda batch: None, **settings):
    """Doubles the items. Returns the results, the batches that were run, and the most that ran at once."""
    batches, running, most = [], [], [0]

    async def double(batch):
        batches.append(batch)
        running.append(batch)
        most[0] = max(most[0], len(running))
        await asyncio.sleep(0)
        running.remove(batch)
        return fault(batch) or [item * 2 for item in batch]

    async def run():
        batcher = Batcher(double, **settings)
        return await asyncio.gather(*map(batcher.submit, items), return_exceptions=True)

    return asyncio.run(run()), batches, most[0]


def raising(error, when=lambda batch: True):
    def fault(batch):
        if when(batch):
            raise error

    return fault


def test_full_batches_go_without_waiting_and_each_caller_gets_its_own_result():
    results, batches, _ = submit_all(range(8), size=4, wait=3600)
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert results == [0, 2, 4, 6, 8, 10, 12, 14]


def test_a_batch_that_never_fills_goes_after_the_wait():
    assert submit_all(range(5), size=4)[1] == [[0, 1, 2, 3], [4]]


@pytest.mark.parametrize("lanes", [1, 3])
def test_as_many_batches_run_at_once_as_there_are_lanes(lanes):
    assert submit_all(range(40), size=4, lanes=lanes)[2] == lanes


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("error", [RowError("bad", "row"), RetryLater("HTTP 500", "row")])
def test_only_the_bad_row_of_a_failed_batch_fails(error, lanes):
    results, batches, _ = submit_all(range(64), raising(error, lambda batch: 37 in batch), size=64, lanes=lanes)
    assert results == [error if item == 37 else item * 2 for item in range(64)]
    assert len(batches) == 1 + 2 * 6


def test_a_passing_fault_of_a_whole_batch_fails_no_row():
    results, _, _ = submit_all(
        range(4), raising(RetryLater("HTTP 500", "batch"), lambda batch: len(batch) == 4), size=4
    )
    assert results == [0, 2, 4, 6]


def test_an_unreachable_server_fails_its_batch_unsplit_and_the_next_is_still_tried():
    error = Unreachable("no connection", "refused")
    results, batches, _ = submit_all(range(4), raising(error, lambda batch: 0 in batch), size=2)
    assert (results, batches) == ([error, error, 4, 6], [[0, 1], [2, 3]])


@pytest.mark.parametrize("error", [Throttled("HTTP 429", "slow down", seconds=5), EngineDown("gone")])
def test_nothing_more_is_sent_to_a_server_that_is_throttling_or_down(error):
    results, batches, _ = submit_all(range(8), raising(error), size=4)
    assert (results, batches) == ([error] * 8, [[0, 1, 2, 3]])


def test_a_row_error_among_the_results_is_raised_for_that_row():
    error = RowError("too long", "row")
    assert submit_all([1, 2], lambda batch: [error, 4], size=2)[:2] == ([error, 4], [[1, 2]])


def test_a_reply_of_the_wrong_length_is_never_matched_to_rows():
    results, _, _ = submit_all([1, 2], lambda batch: [7, 8, 9], size=2)
    assert [str(result) for result in results] == ["bad reply: 3 results for 1 rows"] * 2


def test_choose_decides_what_goes_together():
    def same_parity(items):
        return [position for position, item in enumerate(items) if item % 2 == items[0] % 2]

    assert submit_all(range(6), size=6, choose=same_parity)[1] == [[0, 2, 4], [1, 3, 5]]


def test_a_cancelled_item_is_not_run_and_closing_wakes_everyone():
    async def run():
        batches, started = [], asyncio.Event()

        async def hang(batch):
            batches.append(batch)
            started.set()
            await asyncio.Event().wait()

        batcher = Batcher(hang, size=3)
        batcher.submit("cancelled").cancel()
        results = [batcher.submit(item) for item in "abc"]
        await started.wait()
        await batcher.close()
        return batches, [type(result.exception()) for result in results]

    assert asyncio.run(run()) == ([["a", "b"]], [EngineDown] * 3)
