import asyncio

import pytest

from rowmill.store import ModelCache
from support.commands import invoke
from support.rows import read_rows, write_rows
from support.server import error, prompt_of

pytestmark = pytest.mark.usefixtures("commands_without_prefect", "quick_retries")

VARIABLES = ("URL", "REQUESTS_PATH", "OUTPUT_PATH", "FLUSH_EVERY", "CONCURRENCY", "IGNORE_FIELDS", "TIMEOUT")


def requests(by_variable=False, **options):
    env = dict.fromkeys(VARIABLES) | ({name.upper(): str(v) for name, v in options.items()} if by_variable else {})
    flags = [] if by_variable else [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = invoke("requests", *flags, env=env)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize("by_variable", [False, True])
def test_each_option_has_its_effect_as_a_flag_and_as_a_variable(server, tmp_path, monkeypatch, by_variable):
    async def fault(body):
        await asyncio.sleep(60 if server.prompts.count("p3") == 1 and prompt_of(body) == "p3" else 0.02)
        return error(400, "refused") if prompt_of(body) in ("p4", "p5") else None

    server.fault = fault
    checkpoints, add = [], ModelCache.add
    monkeypatch.setattr(ModelCache, "add", lambda *args: checkpoints.append(len(args[1])) or add(*args))
    rows = [{"id": number, "note": "n", "prompt": f"p{number}", "output": 1} for number in range(12)]
    write_rows(tmp_path / "in" / "req-2", rows[:7])
    write_rows(tmp_path / "in" / "req-10", rows[7:])
    write_rows(tmp_path / "in" / "other.jsonl", [{"prompt": "not asked"}])
    requests(
        by_variable,
        url=f"{server.url}/own?a=1",
        requests_path=tmp_path / "in" / "req",
        output_path=tmp_path / "out.d",
        flush_every=3,
        concurrency=2,
        ignore_fields="id, note,",
        timeout=2,
    )
    assert set(server.paths) == {"/v1/own?a=1"}
    assert {tuple(body) for body in server.bodies} == {("prompt", "output")}
    assert max(server.loads) == 2
    assert server.prompts.count("p3") == 2
    assert max(checkpoints) <= 3 + 2
    parts = [read_rows(part) for part in sorted((tmp_path / "out.d").glob("part-*.jsonl"))]
    records = [record for part in parts for record in part]
    assert list(map(len, parts)) == [3] * 4
    assert [record["request"] for record in records] == rows
    assert records[4] == {"request": rows[4], "error": 'HTTP 400: {"error": {"message": "refused"}}'}
    assert list(records[0]) == ["request", "response"]
    assert records[0]["response"]["choices"][0]["text"] == "echo p0"


def test_a_hundred_are_in_flight_by_default_and_failures_do_not_block_the_file(server, tmp_path, monkeypatch):
    async def refuse_when_full(body):
        while len(server.bodies) < 100:
            await asyncio.sleep(0.01)
        return error(422)

    server.fault = refuse_when_full
    monkeypatch.setenv("SERVER_KEY", "a-named-key")
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": str(number)} for number in range(150)])
    requests(url=server.url, requests_path=source, output_path=tmp_path / "out.jsonl", api_key_env="SERVER_KEY")
    assert max(server.loads) == 100
    assert server.headers[0]["Authorization"] == "Bearer a-named-key"
    assert [list(record) for record in read_rows(tmp_path / "out.jsonl")] == [["request", "error"]] * 150


def test_the_log_file_and_the_default_output(prefect_api, server, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}])
    requests(url=server.url, requests_path=source, log_file=tmp_path / "log")
    assert len(read_rows(tmp_path / "in_output.jsonl")) == 1
    assert "Published 1 row" in (tmp_path / "log").read_text()


def test_a_missing_input_is_named_and_debug_adds_the_traceback(prefect_api, server, tmp_path):
    result = invoke("requests", "--url", server.url, "--requests-path", tmp_path / "absent.jsonl", "--debug")
    assert result.exit_code == 3
    assert "absent.jsonl: there is no such file" in result.stderr
    assert "Traceback" in result.stderr
