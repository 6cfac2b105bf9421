import asyncio
import threading
import time
from collections import Counter

import pytest
from aiohttp import web

from rowmill import RowmillError
from support.rows import reviews
from support.server import FakeServer, error, prompt_of

pytestmark = pytest.mark.usefixtures("quick_retries")

ECHOES = [f"echo review {number}" for number in range(20)]


def test_passing_faults_are_retried(run, server):
    faults = [
        lambda: error(500),
        lambda: error(502),
        lambda: error(503),
        lambda: "reset",
        lambda: asyncio.sleep(60),
        lambda: web.Response(text="<html>Welcome to nginx</html>"),
        lambda: web.json_response({"choices": []}),
        lambda: web.json_response({"choices": [{"message": {"content": 7}}]}),
        lambda: web.json_response([1]),
    ]
    by_row = {f"review {number}": fault for number, fault in enumerate(faults)}
    server.fault = lambda body: by_row.pop(prompt_of(body), lambda: None)()
    run(request_timeout=2)
    assert run.answers == ECHOES
    assert len(server.bodies) >= 20 + len(faults)


def test_retries_back_off_with_jitter(run, server, monkeypatch):
    sleep, pauses = asyncio.sleep, []

    def noting(seconds):
        if seconds >= 100:
            pauses.append(seconds)
        return sleep(0 if seconds >= 100 else seconds)

    monkeypatch.setattr("rowmill.executors.online.sender.FIRST_BACKOFF", 200)
    monkeypatch.setattr("rowmill.executors.online.sender._LONGEST_BACKOFF", 10_000)
    monkeypatch.setattr(asyncio, "sleep", noting)
    server.fault = lambda body: error(500) if len(server.bodies) <= 3 else None
    run(reviews(1))
    assert [100 * 2**step < pause < 200 * 2**step for step, pause in enumerate(pauses)] == [True] * 3


@pytest.mark.parametrize("bad_rows", [1, 12])
def test_rows_that_always_fail_are_blamed_also_when_no_other_is_left_to_ask(run, server, bad_rows):
    bad = {f"review {number}" for number in range(3, 3 + bad_rows)}
    server.fault = lambda body: error(500, "boom") if prompt_of(body) in bad else None
    for _ in range(2):
        assert run(checks={"max_failed_fraction": 0.9}, max_attempts=3)["rows"]["failed"] == bad_rows
        assert {Counter(server.prompts)[prompt] for prompt in bad} == {3}
    assert run.rows[3]["output_error"] == "HTTP 500: boom"


def test_a_429_pauses_the_whole_run_for_retry_after(run, server):
    server.fault = lambda body: error(429, headers={"Retry-After": "1"}) if len(server.bodies) == 10 else None
    run(concurrency=1)
    assert run.answers == ECHOES
    assert server.times[10] - server.times[9] >= 1


def test_429s_use_up_no_attempts(run, server):
    server.fault = lambda body: error(429, headers={"Retry-After": "0.01"}) if len(server.bodies) <= 12 else None
    assert run(reviews(1), max_attempts=2)["rows"]["inferred"] == 1


def test_concurrency_backs_off_and_recovers(run, server):
    async def crowded_at_first(body):
        if len(server.bodies) < 150 and server.loads[-1] > 4:
            return error(429, headers={"Retry-After": "0.01"})
        await asyncio.sleep(0.02)
        return None

    server.fault = crowded_at_first
    assert run(reviews(900), concurrency=16)["rows"]["inferred"] == 900
    assert max(server.loads[100:150]) <= 7
    assert max(server.loads[-300:]) >= 12


@pytest.mark.parametrize("limit", [{"requests_per_minute": 600}, {"tokens_per_minute": 3000}])
def test_the_jobs_own_rate_limits_hold(run, server, limit):
    run(**limit, sampling={"max_tokens": 3})
    # Ten requests a second either way, since each uses five tokens; the first few may go at once.
    assert server.times[-1] - server.times[0] >= 1.6


@pytest.mark.parametrize("outage", ["closed", 500, 503])
def test_an_outage_is_waited_out_and_blames_no_row(run, server, outage):
    began = []

    def go_down_for_a_while(body):
        if len(server.bodies) == 30:
            began.append(time.monotonic())
            if outage == "closed":
                threading.Thread(target=lambda: (server.stop(), time.sleep(1.5), server.start())).start()
        return error(outage) if began and outage != "closed" and time.monotonic() < began[0] + 1.5 else None

    server.fault = go_down_for_a_while
    manifest = run(reviews(300), concurrency=4, max_attempts=2)
    assert (manifest["rows"]["inferred"], manifest["requests"]["retries"] > 0) == (300, True)


@pytest.mark.parametrize("status", [500, 429])
def test_an_outage_that_lasts_stops_the_run_and_the_next_one_asks_for_the_rest(run, server, status):
    server.fault = lambda body: error(status) if len(server.bodies) > 12 else None
    with pytest.raises(RowmillError, match=r"outage_timeout \(0.5 s\), so no row is blamed"):
        run(concurrency=1, outage_timeout=0.5, checks={"max_failed_fraction": 1})
    assert not run.output.exists()
    server.fault = None
    run()
    assert (len(server.bodies), run.answers) == (8, ECHOES)


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [(401, None, "Check the key"), (404, None, "Check model"), (429, "insufficient_quota", "Raise the quota")],
)
def test_a_bad_key_an_unknown_model_or_spent_quota_stops_at_once(run, server, status, code, remedy):
    server.fault = lambda body: error(status, code=code)
    with pytest.raises(RowmillError, match=remedy):
        run(concurrency=1)
    assert len(server.bodies) == 1


@pytest.mark.parametrize("death", ["closed", "failing"])
def test_a_dead_member_of_a_url_list_is_routed_around(run, server, death):
    dead, other = FakeServer(), FakeServer()
    dead.fault = lambda body: error(500)
    if death == "closed":
        dead.stop()
    manifest = run(reviews(300), url=[dead.url, server.url, other.url], concurrency=6)
    dead.close()
    other.close()
    assert manifest["rows"]["inferred"] == len(server.bodies) + len(other.bodies) == 300
    assert min(len(server.bodies), len(other.bodies)) > 50 > len(dead.bodies)
