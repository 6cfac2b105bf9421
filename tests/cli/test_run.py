import json
import os
import pty
import sqlite3
import subprocess

import psutil
import pytest

from rowmill import BadJob, Job
from support.commands import invoke
from support.processes import BIN, rowmill, start_rowmill, wait_for
from support.rows import read_rows
from support.server import error, prompt_of


def flags(run):
    return ["--input", run.input, "--output", run.output, "--url", run.server.url, "--prompt", "{{ text }}"]


@pytest.mark.slow
def test_with_no_server_configured_it_uses_the_embedded_one_which_dies_with_it(run, server, tmp_path):
    # Nothing may be sent anywhere by default, so these are left to Rowmill; DO_NOT_TRACK stays as a net.
    unset = ["PREFECT_API_URL", "PREFECT_SERVER_ANALYTICS_ENABLED", "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY"]
    env = dict.fromkeys(unset) | {"PREFECT_HOME": str(tmp_path / "home")}
    seen = []
    with start_rowmill("run", *flags(run), env=env) as process:

        def kill_at_the_first_request(body):
            if not seen:
                seen.extend((child, child.environ()) for child in psutil.Process(process.pid).children(recursive=True))
                process.kill()

        server.fault = kill_at_the_first_request
        process.communicate()
    assert {environ["PREFECT_SERVER_ANALYTICS_ENABLED"].lower() for _, environ in seen} == {"false"}
    assert all(float(env["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL"]) >= 1 for _, env in seen)
    wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child, _ in seen), 30)

    done = rowmill("run", *flags(run), "--json", "--chunk-rows", 2, "--log-file", tmp_path / "log", env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"]["total"] == 20
    starts = [line.split()[0] for line in done.stderr.splitlines() if "/20 rows" not in line]
    assert starts == ["Engine:", "20", "Published", "Rows", "Chunks", "Tokens", "Report"]
    assert "Finished in state Completed" in (tmp_path / "log").read_text()

    with sqlite3.connect(tmp_path / "home" / "prefect.db") as history:
        query = (
            "SELECT count(*) FROM task_run WHERE name LIKE 'chunk % of 10' AND state_name IN ('Completed', 'Cached')"
        )
        assert history.execute(query).fetchone() == (10,)


def test_a_terminal_gets_a_progress_bar(run):
    screen, terminal = pty.openpty()
    command = [BIN / "rowmill", "run", *flags(run), "--no-prefect"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "LANG": "C.UTF-8"}):
        os.close(terminal)
        shown = b""
        while b"Published" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert "━" in shown.decode(errors="replace")
    assert b"20/20 rows" in shown


@pytest.mark.parametrize(
    ("more", "code", "words"),
    [
        (["--temprature", 1], 2, "Did you mean --temperature?"),
        (["--top-p", 0.5], 2, "top_p is for sampling"),
        (["--max-tokens", "many"], 2, "sampling.max_tokens: it should be a valid integer"),
        (["--input", "nowhere.csv"], 3, "nowhere.csv"),
        (["--max-failed-fraction", 0], 4, "out.rejected.jsonl"),
        (["--url", "http://127.0.0.1:1", "--outage-timeout", 0.1], 1, "no connection"),
    ],
)
@pytest.mark.parametrize("way", [(), ("--no-prefect",)], ids=["flow", "direct"])
def test_an_expected_failure_has_its_exit_code_and_no_traceback(prefect_api, run, server, way, more, code, words):
    server.fault = lambda body: error(400) if prompt_of(body) == "review 3" else None
    result = invoke("run", *flags(run)[: 4 if "--url" in more else 6], "--prompt", "{{ text }}", *more, *way)
    assert (result.exit_code, result.stdout) == (code, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_flags_override_the_file_whose_paths_are_relative_to_it(run, server, monkeypatch):
    (run.folder / "job.yaml").write_text(
        f"input: in.jsonl\noutput: made/out.jsonl\nurl: {server.url}\ninput_column: id\n"
        "sampling: {max_tokens: 9, stop: no}"
    )
    monkeypatch.chdir(run.folder.parent)
    more = ["--prompt", "{{ text }}", "--sampling.temperature=0.5", "--engine-options.extra_body", '{"user": "007"}']
    more += ["--system", "007", "--limit", 1, "--no-prefect"]
    assert invoke("run", f"{run.folder.name}/job.yaml", *more).exit_code == 0
    (body,) = server.bodies
    assert (body["max_tokens"], body["stop"], body["temperature"], body["user"]) == (9, ["no"], 0.5, "007")
    assert [message["content"] for message in body["messages"]] == ["007", "review 0"]
    assert len(read_rows(run.folder / "made" / "out.sample.jsonl")) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("input: a.csv\nmodle: m", "there is no field modle. Did you mean model"),
        ("input: a.csv\nmodel: m\ntemperature: 1", "Did you mean sampling.temperature"),
        ("input: a.csv\nmodel: m\nprompt: Review: {{ text }}", "line 3: this is not valid YAML"),
        ("input: a.csv\nmodel: m\nprompt: {{ text }}", "Put quotes around"),
        ("input: a.csv\nmodel: m\nmodel: n", "line 3.*model is given twice"),
        ("model: m", "input: it is missing"),
        ("input: a.csv\nmodel: m\nmode: embed\nsystem: hi", "system has no effect in mode embed"),
        ("input: a.csv\nmodel: m\napi_key_env: sk-1234", "not the key itself"),
        ("input: a.csv\nmodel: m\nsampling: {min_tokens: 9, max_tokens: 3}", "above max_tokens"),
    ],
)
def test_a_bad_job_file_is_refused_with_its_place_and_remedy(tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(BadJob, match=rf"job\.yaml.*{words}"):
        Job.from_file(tmp_path / "job.yaml")
