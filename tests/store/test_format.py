"""Format 1 is fixed. If a test here fails, users would pay again for their answers: change the code instead."""

import hashlib
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import rowmill
from rowmill import Job
from support.rows import write_rows

FIXTURE = Path(__file__).parent / "format-1"
SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"type": "integer"}}}
EVERY_OPTION = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "repetition_penalty": 1.1, "stop": ["."], "seed": 3}


def stored_keys(run):
    files = run.store.glob("answers/*/*.parquet")
    return sorted(key.hex() for file in files for key in pq.read_table(file)["key"].to_pylist())


def test_a_key_is_what_the_docs_say(run):
    write_rows(run.input, [{"text": "café"}])
    run()
    model = b'{"engine":"openai","model":"m","options":{},"revision":null}'
    shared = b'{"mode":"generate","model":%b,"settings":{},"tag":""}' % model
    body = '{"messages":[{"role":"user","content":"café"}]}'.encode()
    assert stored_keys(run) == [hashlib.sha256(hashlib.sha256(shared).digest() + body).hexdigest()[:32]]


@pytest.mark.parametrize(
    ("fields", "keys", "seeds"),
    [
        ({"system": "Be brief."}, ["1aa6fb76d716ad17994b37a75e27d976"], []),
        ({"chat": False, "revision": "2"}, ["02636f191845d9a4f2e42ba0264c4304"], []),
        ({"output_schema": SCHEMA}, ["ffd9b8ccb568252841932d69a8638b20"], []),
        (
            {"sampling": EVERY_OPTION},
            ["8c8b76270ee8737b8b63fccca807fbfd", "c7e968911cb3a30e56e1e9d239db91fa"],
            [424093855, 424093856],
        ),
    ],
)
def test_golden_keys(run, server, fields, keys, seeds):
    write_rows(run.input, [{"text": 'a "café" \U0001f600\n'}] * 2)
    run(**fields, checks={"max_failed_fraction": 1})
    assert stored_keys(run) == keys
    assert sorted(body["seed"] for body in server.bodies if "seed" in body) == seeds


@pytest.mark.parametrize("name", ["greedy", "sampled", "hub"])
def test_a_store_of_format_1_opens_whole(tmp_path, server, name):
    """Its server is gone and its hub model is not loaded: every answer comes from the fixture."""
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    job = Job.from_file(folder / f"{name}.yaml", **{} if name == "hub" else {"url": server.url})
    manifest = rowmill.run(job).manifest
    assert (manifest["requests"]["asked"], server.bodies) == (0, [])
    assert (folder / f"{name}.jsonl").read_bytes() == (FIXTURE / f"{name}.jsonl").read_bytes()
