"""Formatters, folder output and the payload log."""

import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web

import rowmill
from rowmill import BadJob, Job, RowmillError
from rowmill.job.split import output_settings
from rowmill.output.formatters import load_formatter
from rowmill.types import Failure, Model
from support.parts import mode_of
from support.rows import read_rows, reviews
from support.server import error, prompt_of, saying

EXAMPLE = Path(__file__).parents[2] / "examples" / "formatter" / "job.yaml"
ANY_FAILURES = {"max_failed_fraction": 1}
ANSWER = {"error": None, "finish_reason": "stop", "prompt_tokens": 2, "completion_tokens": 3}


def formatter(**fields):
    job = Job(input="in.csv", model="m", **fields)
    loaded = load_formatter(output_settings(job), mode_of(job, Model("openai", "m"), pa.schema({"input": pa.string()})))
    return loaded and (lambda row, answer, failure=None: loaded(row, answer, failure))


def logged(run):
    return [entry for part in sorted(run.folder.glob("out.jsonl.payloads/*.jsonl")) for entry in read_rows(part)]


def test_the_example_formatter_is_found_beside_its_job(server, tmp_path):
    rowmill.run(EXAMPLE, url=server.url, output=tmp_path / "out.jsonl")
    question = "What colour is grass?"
    assert read_rows(tmp_path / "out.jsonl")[1] == {
        "id": "smollm2-2",
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": f"echo {question}"}],
        "usable": True,
    }


def test_a_formatter_that_raises_names_the_row_and_loses_no_answer(run, server):
    module = run.folder / "mine.py"
    module.write_text("def record(row, answer):\n    return {'ratio': 1 / (row['id'] - 6), **answer}\n")
    with pytest.raises(RowmillError, match=r"in.jsonl line 7: the formatter raised ZeroDivisionError.*mine.py line 2"):
        run(formatter=f"{module}:record")
    assert not run.output.exists()
    module.write_text(module.read_text().replace("- 6", "+ 1"))
    run(formatter=f"{module}:record", output_column="reply")
    assert server.prompts == []
    assert run.rows[1] == {"ratio": 0.5, "output": "echo review 1", **ANSWER}


def test_formatters_in_two_folders_each_get_the_module_beside_them(run):
    for name in ("first", "second", "first"):
        (folder := run.folder / name).mkdir(exist_ok=True)
        (folder / "beside.py").write_text(f"NAME = {name!r}\n")
        (folder / "mine.py").write_text("import beside\ndef record(row, answer):\n    return {'by': beside.NAME}\n")
        run(formatter=f"{folder / 'mine.py'}:record")
        assert run.rows[0] == {"by": name}


def test_a_formatter_that_trips_on_a_row_without_an_answer_is_told_so(run):
    module = run.folder / "mine.py"
    module.write_text("def record(row, answer):\n    return answer['output'] and {}\n")
    with pytest.raises(RowmillError, match=r"line 2: the formatter returned NoneType.*This row has no answer.*empty"):
        run([{"text": "a"}, {"text": ""}], formatter=f"{module}:record")


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("openai_batch", "", "Did you mean openai-batch"),
        ("absent:record", "", "beside the job file"),
        ("mine:record", "import absent", "No module named 'absent'. Fix its module"),
        ("mine:record", "def record(:", "SyntaxError"),
        ("mine:record", "def records(row, answer): ...", "Did you mean records"),
        ("mine:record", "def record(row): ...", "too many positional arguments"),
        ("mine:record", "def record(row, answer, source): ...", "source"),
        ("mine:record", "async def record(row, answer): ...", "async"),
    ],
)
def test_a_formatter_that_cannot_work_is_a_bad_job(tmp_path, monkeypatch, name, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(BadJob, match=message):
        formatter(formatter=name)


def test_options_that_no_formatter_takes_are_refused_before_any_request(run, server):
    with pytest.raises(BadJob, match="colour"):
        run(formatter_options={"colour": "red"})
    assert server.prompts == []


def test_request_response_has_a_response_or_an_error():
    record, row = formatter(formatter="request-response"), {"input": "a"}
    assert record(row, ANSWER | {"output": "b"}) == {
        "request": row,
        "response": {"output": "b", "finish_reason": "stop", "prompt_tokens": 2, "completion_tokens": 3},
    }
    failed = record(row, ANSWER | {"output": None, "error": "too long: x"}, Failure("too long", "x"))
    assert failed == {"request": row, "error": "too long: x"}


def test_openai_batch_gives_generated_text_and_embeddings_openais_bodies():
    record = formatter(formatter="openai-batch", output_schema={"type": "array"}, sampling={"n": 2, "temperature": 1})
    first, second = (record(row, ANSWER | {"output": [[1], []]}) for row in ({"custom_id": "a"}, {}))
    assert (first["custom_id"], second["custom_id"]) == ("a", "row-2")
    body = first["response"]["body"]
    assert [choice["message"]["content"] for choice in body["choices"]] == ["[1]", "[]"]
    assert body["usage"] == {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
    embedded = formatter(formatter="openai-batch", mode="embed")({}, ANSWER | {"output": [0.5]})
    assert embedded["response"]["body"]["data"] == [{"object": "embedding", "index": 0, "embedding": [0.5]}]


def test_a_folder_holds_numbered_parts_in_order_and_none_from_before(run):
    folder = run.folder / "parts"
    folder.mkdir()
    (folder / "part-1.jsonl").write_text("someone else's")
    run(reviews(23), output=folder, output_options={"part_rows": 2})
    parts = sorted(folder.glob("part-*-*"))
    assert [row["id"] for part in parts for row in read_rows(part)] == list(range(23))
    assert json.loads((folder / "_manifest.json").read_text())["output"]["parts"] == [
        {"name": part.name, "sha256": hashlib.sha256(part.read_bytes()).hexdigest()} for part in parts
    ]
    run(reviews(5), output=folder, output_options={"part_rows": 2, "format": "parquet"})
    assert [part.suffix for part in folder.glob("part-*-*")] == [".parquet"] * 3
    assert (folder / "part-1.jsonl").read_text() == "someone else's"
    (folder / "part-1.jsonl").unlink()
    assert pq.read_table(folder)["output"].to_pylist() == [f"echo review {number}" for number in range(5)]


def test_the_payload_log_has_each_request_with_its_id_timing_and_attempts(run, server, quick_retries):
    def fault(body):
        if prompt_of(body) == "bad":
            return error(400, "refused")
        return web.Response(status=500) if server.prompts.count("flaky") == 1 and prompt_of(body) == "flaky" else None

    server.fault = fault
    rows = [{"text": text} for text in ("good", "flaky", "bad", "good")]
    run(rows, payload_log="both", checks=ANY_FAILURES)
    entries = {prompt_of(entry["request"]): entry for entry in logged(run)}
    assert {text: (e["attempts"], e["error"], (e["response"] or {}).get("output")) for text, e in entries.items()} == {
        "good": (1, None, ["echo good"]),
        "flaky": (2, None, ["echo flaky"]),
        "bad": (1, "HTTP 400: refused", None),
    }
    assert len({entry["id"] for entry in logged(run)}) == 3
    assert all(entry["seconds"] > 0 and entry["sent_at"].endswith("+00:00") for entry in entries.values())
    run(payload_log="both", checks=ANY_FAILURES)
    assert [entry["id"] for entry in logged(run)].count(entries["bad"]["id"]) == 2
    assert len(logged(run)) == 4


@pytest.mark.parametrize(("setting", "kept"), [("off", None), ("requests", "request"), ("responses", "response")])
def test_the_payload_log_keeps_only_the_side_that_is_asked_for(run, monkeypatch, setting, kept):
    monkeypatch.setattr("rowmill.executors.payload_log._PART_BYTES", 500)
    run(payload_log=setting)
    assert [entry.keys() & {"request", "response"} for entry in logged(run)] == ([{kept}] * 20 if kept else [])


def test_the_payload_log_is_whole_json_without_any_credential(run, server, monkeypatch):
    monkeypatch.setenv("KEY", 'sk-with-"quote"')
    server.fault = lambda body: saying(f"you sent {server.headers[-1]['Authorization']}")
    links = {"a": 'see "http://h/?token=in-a-link"', "site": "http://h", "mail": "me@example.com"}
    row = {"prompt": "a", "api_key": "in-the-body", "token": "word", **links}
    run([row], mode="raw", prompt=None, api_key_env="KEY", payload_log="both")
    [entry] = logged(run)
    assert entry["request"] == row | {"api_key": "***", "a": 'see "http://h/?token=***"'}
    assert entry["response"]["choices"][0]["message"]["content"] == "you sent Bearer ***"
