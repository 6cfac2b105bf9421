"""Classify, embed and image jobs from start to end, and `rowmill tune`."""

import base64
import json
import logging
import signal
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from aiohttp import web
from click.testing import CliRunner

import rowmill
from rowmill import Job
from rowmill.cli import main
from rowmill.cli.tune import describe
from rowmill.errors import BadJob
from rowmill.pipeline.tuning import tune_job
from support.models import SMALL, save_untrained
from support.pictures import data_url, picture
from support.rows import read_rows, write_rows
from support.server import error

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_readme_shows_the_demos_job_and_the_rows_that_it_gives(tmp_path):
    readme, file = (EXAMPLES.parent / "README.md").read_text(), EXAMPLES / "reviews" / "job.yaml"
    assert set(readme.split("```yaml\n")[1].split("```")[0].splitlines()) < set(file.read_text().splitlines())
    rows = rowmill.run(file, output=tmp_path / "out.jsonl", limit=2, progress=False).to_list()
    shown = [line for line in readme.splitlines() if line.startswith(("| 1 |", "| 2 |"))]
    assert shown == ["| {id} | {product} | {text} | {output} |".format(**row) for row in rows]


def test_the_labels_example_labels_its_reviews(tmp_path):
    result = rowmill.run(EXAMPLES / "labels" / "job.yaml", output=tmp_path / "out.csv", progress=False)
    assert [row["sentiment"] for row in result.to_list()] == ["positive", "negative"] * 6
    assert result.manifest["metrics"] == {"unsure": 0}


def test_the_images_example_names_a_colour(tmp_path):
    fields = {"output": tmp_path / "out.csv", "engine": "transformers", "limit": 1}
    (row,) = rowmill.run(EXAMPLES / "images" / "job.yaml", progress=False, **fields).to_list()
    assert row["colour"].strip() == "Red"


def test_the_classify_example_labels_its_reviews(tmp_path):
    rowmill.run(Job.from_file(EXAMPLES / "classify" / "job.yaml", output=str(tmp_path / "out.jsonl")))
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["sentiment"] for row in rows] == ["POSITIVE", "NEGATIVE"] * 4
    assert [sum(row["sentiment_probabilities"]) for row in rows] == pytest.approx([1] * 8)


def test_the_embed_example_puts_articles_on_one_subject_side_by_side(tmp_path):
    rowmill.run(
        Job.from_file(EXAMPLES / "embed" / "job.yaml", output=str(tmp_path / "out.parquet"), engine="transformers")
    )
    column = pq.read_table(tmp_path / "out.parquet")["vector"]
    assert column.type.value_type == pa.float32()
    vectors = np.array(column.to_pylist())
    assert (vectors @ vectors.T - np.eye(6)).argmax(axis=1).tolist() == [1, 0, 3, 2, 5, 4]


def test_a_servers_embeddings_are_read_in_either_format_and_a_bad_reply_is_asked_again(run, server, quick_retries):
    replies = {
        "packed": [base64.b64encode(struct.pack("<2f", 0.5, -1)).decode()],
        'a "list"': [[0.25, 2]],
        "flaky": [[], "not base64!", [[1, 2]], [3, 4]],
    }

    def embeddings(body):
        if body["input"] not in replies:
            return error(400, "over the limit", code="context_length_exceeded")
        return web.json_response({"data": [{"embedding": replies[body["input"]].pop(0)}]})

    server.fault = embeddings
    rows = [{"input": text} for text in [*replies, "packed", "long", "", ["a"]]]
    run(
        rows,
        mode="embed",
        prompt=None,
        checks={"max_failed_fraction": 1},
        engine_options={"extra_body": {"dimensions": 2}},
    )
    assert run.answers == [[0.5, -1], [0.25, 2], [3, 4], [0.5, -1], None, None, None]
    assert [row["output_error"].partition(":")[0] for row in run.rows[4:]] == ["too long", "empty", "invalid input"]
    assert {(path, body["dimensions"]) for path, body in zip(server.paths, server.bodies, strict=True)} == {
        ("/v1/embeddings", 2)
    }


def test_an_answer_for_truncated_text_is_not_served_to_a_job_that_does_not_truncate(run, server):
    server.fault = lambda body: web.json_response({"data": [{"embedding": [body.get("truncate_prompt_tokens", 0)]}]})
    run([{"text": "a"}], mode="embed", truncate=True)
    assert run.answers == [[-1]]
    run(mode="embed")
    assert run.answers == [[0]]


def test_a_renamed_image_is_not_asked_again_and_an_edited_one_is(run, server):
    def ask(**files):
        for name, colour in files.items():
            if colour:
                (run.folder / name).write_bytes(picture(colour))
        rows = [{"image": name} for name in files]
        run(rows, prompt="What is this?", image_column="image", checks={"max_failed_fraction": 0.5})
        return sorted(prompt[0]["image_url"]["url"] for prompt in server.prompts)

    assert ask(a="red", b="blue", copy="red") == sorted(data_url(picture(colour)) for colour in ("red", "blue"))
    assert ask(renamed="red", b="green", gone=None) == [data_url(picture("green"))]
    assert run.rows[2]["output_error"].startswith("missing image:")


@pytest.fixture(scope="module")
def tunable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    rows = [{"input": [7] * length} for length in [*range(1, 30), 46, 5000]]
    return {
        "input": str(write_rows(folder / "in.jsonl", rows)),
        "model": str(save_untrained(folder / "model", "llama", **SMALL)),
        "engine": "transformers",
    }


def test_tune_reports_the_fastest_size_that_it_timed_and_writes_nothing(tunable, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("rowmill.cli.tune.Console", lambda *_: logging.NullHandler())
    flags = [word for name, value in tunable.items() for word in (f"--{name}", value)]
    result = CliRunner().invoke(
        main, ["tune", *flags, "--max-tokens", "4", "--seconds", "0", "--max-batch-size", "3", "--json"]
    )
    report = json.loads(result.stdout)
    speeds = {timing["batch_size"]: timing["tokens_per_second"] for timing in report["timings"]}
    assert list(speeds) == [1, 2, 3, None]
    assert speeds[report["fastest"]] == max(speeds[1], speeds[2], speeds[3])
    assert "(50 tokens) on cpu, estimated from its free memory: 3 or more" in describe(report)
    assert sorted(path.name for path in Path(tunable["input"]).parent.iterdir()) == ["in.jsonl", "model"]


def test_tune_finds_the_largest_batch_of_the_longest_row_with_its_answer(tunable, monkeypatch):
    forward = transformers.LlamaModel.forward

    def small_device(self, input_ids, **others):
        if input_ids.numel() > 11 * 49:
            raise torch.OutOfMemoryError
        return forward(self, input_ids, **others)

    monkeypatch.setattr(transformers.LlamaModel, "forward", small_device)
    monkeypatch.setattr("rowmill.engines.transformers.tuning.Tuner.tries_memory", True)
    assert tune_job(Job(**tunable, sampling={"max_tokens": 4}), seconds=0)["largest"] == 11


def test_tune_refuses_an_engine_that_makes_its_own_batches():
    with pytest.raises(BadJob, match="Set it to transformers"):
        tune_job(Job(input="in.csv", url="http://127.0.0.1:9/v1"))
