"""The real command, stopped in the middle of a chunk."""

import asyncio
import signal

import pytest

from support.processes import start_rowmill, wait_for
from support.rows import reviews, write_rows


def command(run, *more):
    job = ["--input", run.input, "--output", run.output, "--url", run.server.url, "--model", "m"]
    return ["run", *job, "--prompt", "{{ text }}", "--concurrency", 4, *more]


def test_sigkill_costs_at_most_the_requests_in_flight_and_one_checkpoint(run, server):
    write_rows(run.input, reviews(1500))
    with start_rowmill(*command(run, "--flush-every", 50, "--no-prefect")) as process:
        server.fault = lambda body: process.kill() if len(server.bodies) == 777 else None
        process.communicate()
    paid, server.fault = set(server.prompts), None
    assert (process.returncode, run.output.exists()) == (-signal.SIGKILL, False)
    run()
    assert len(paid & set(server.prompts)) <= 4 + 50
    assert [(row["id"], row["output"]) for row in run.rows] == [(n, f"echo review {n}") for n in range(1500)]


@pytest.mark.parametrize("way", [(), ("--no-prefect",)], ids=["flow", "direct"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_sigterm_store_all_that_has_arrived_and_say_how_to_go_on(prefect_api, run, server, number, way):
    write_rows(run.input, reviews(100))
    server.fault = lambda body: asyncio.sleep(3600) if len(server.bodies) > 60 else None
    with start_rowmill(*command(run, *way)) as process:
        wait_for(lambda: len(server.bodies) == 64 or process.poll())
        process.send_signal(number)
        _, said = process.communicate()
    assert (process.returncode, "Traceback" in said) == (1, False)
    assert said.endswith("run the same command again to go on.\n")
    server.fault = None
    assert run()["rows"]["reused"] == 60
