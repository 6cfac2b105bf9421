import re
from contextlib import closing

import pytest
from aiohttp import web

from rowmill.executors.online.concurrency import ConcurrencyLimiter
from rowmill.store import ModelCache
from support.commands import invoke
from support.fake_vllm import FakeVllm
from support.models import SMALL, save_untrained
from support.pictures import picture
from support.rows import read_rows, write_rows
from support.server import FakeServer, error, prompt_of

pytestmark = pytest.mark.usefixtures("commands_without_prefect")


@pytest.fixture
def infer(server, tmp_path, monkeypatch):
    """Runs the command in a folder, by default against the fake server, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "in.jsonl", [{"id": 1, "input": "one two three"}, {"id": 2, "input": "four"}])

    def call(options="", then=None, model="org/m", exit_code=0, env=None):
        server.forget()
        then = then or f"openai --url {server.url}"
        result = invoke("infer", "--model_name", model, *f"--input_file in.jsonl {options} {then}".split(), env=env)
        assert result.exit_code == exit_code, result.output
        return result.output

    return call


def settings(server):
    return {name: value for name, value in server.bodies[0].items() if name not in ("messages", "seed")}


class PictureServer(FakeServer):
    async def _handle(self, request):
        return web.Response(body=picture("green"))


def test_the_defaults_are_greedy_and_a_failed_row_is_not_completed(infer, server, tmp_path):
    server.fault = lambda body: error(400, "refused") if prompt_of(body) == "four" else None
    assert "Warning" not in infer()
    assert settings(server) == {"model": "org/m", "max_tokens": 256, "temperature": 0, "stop": ["[STOP]"]}
    assert read_rows(tmp_path / "in_output.jsonl") == [
        {"id": 1, "input": "one two three", "output": ["echo one two three"], "inference_completed": True}
        | {"output_error": None},
        {"id": 2, "input": "four", "output": [], "inference_completed": False, "output_error": "HTTP 400: refused"},
    ]


def test_columns_and_files_take_the_given_names(prefect_api, infer, server, tmp_path):
    (tmp_path / "data.csv").write_text("question,output\nwhy,kept\n")
    names = "--input_file data.csv --input_column question --output_column reply --generation_complete_column done"
    infer(f"{names} --model_name_in_output_file --log_file run.log")
    expected = [{"question": "why", "output": "kept", "reply": ["echo why"], "done": True, "reply_error": None}]
    assert read_rows(tmp_path / "data_m_output.jsonl") == expected
    assert "Published 1 row" in (tmp_path / "run.log").read_text()
    assert "goes to other.jsonl" in infer(f"{names} --output_file other.csv")
    assert read_rows(tmp_path / "other.jsonl") == expected
    assert server.bodies == []


def test_a_column_that_would_be_overwritten_is_refused_and_debug_shows_where(infer, server):
    printed = infer("--generation_complete_column id --debug", exit_code=3)
    assert "already has a column id" in printed
    assert "Traceback" in printed
    assert server.bodies == []


def test_sampling_options_reach_the_model_and_a_seed_repeats_its_samples(infer, server, tmp_path):
    options = (
        "--do_sample --temperature 0.7 --top_p 0.9 --top_k 40 --num_return_sequences 3 --repetition_penalty 1.2 "
        "--max_new_tokens 2 --stop_strings END --stop_strings FIN --output_file out.jsonl --random_seed"
    )
    infer(f"{options} 1")
    assert settings(server) == {
        "model": "org/m",
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 40,
        "n": 3,
        "repetition_penalty": 1.2,
        "max_tokens": 2,
        "stop": ["END", "FIN"],
    }
    first = read_rows(tmp_path / "out.jsonl")
    assert len(set(first[0]["output"])) == 3
    infer(f"{options} 1 --ignore_checkpoint")
    assert (len(server.bodies), read_rows(tmp_path / "out.jsonl")) == (2, first)
    infer(f"{options} 2")
    assert read_rows(tmp_path / "out.jsonl") != first


@pytest.mark.parametrize(
    ("options", "ignored"),
    [
        ("--temperature 0.7", "--temperature, --top_p, --top_k, --num_return_sequences: without --do_sample"),
        ("--do_sample --temperature 0", "--do_sample, --top_p, --top_k, --num_return_sequences: at temperature 0"),
    ],
)
def test_greedy_decoding_warns_of_what_it_ignores(infer, server, options, ignored):
    then = "openai --batch_name mine"
    options += " --top_p 0.5 --top_k 5 --num_return_sequences 2 --dtype float16 --stop_strings="
    printed = infer(options, then, env={"OPENAI_BASE_URL": server.url})
    assert re.findall(r"Warning: Ignoring (--\w+):", printed) == ["--batch_name", "--dtype"]
    assert f"Warning: Ignoring {ignored}" in printed
    assert settings(server) == {"model": "org/m", "max_tokens": 256, "temperature": 0}


def test_checkpoints_come_at_least_every_fraction_of_the_rows(infer, server, tmp_path, monkeypatch):
    sizes, add = [], ModelCache.add
    monkeypatch.setattr(ModelCache, "add", lambda *args: sizes.append(len(args[1])) or add(*args))
    monkeypatch.setattr("rowmill.executors.online.executor.ConcurrencyLimiter", lambda most: ConcurrencyLimiter(1))
    write_rows(tmp_path / "in.jsonl", [{"input": str(number)} for number in range(40)])
    infer("--checkpoint_every 0.1 --do_sample --top_k -1")
    assert (sum(sizes), max(sizes)) == (40, 4)
    assert settings(server) == {"model": "org/m", "max_tokens": 256, "temperature": 1, "stop": ["[STOP]"]}


def test_a_vlm_is_sent_images_only_from_where_the_options_allow(infer, server, tmp_path, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("pictures")
    for path, colour in ((tmp_path / "a.png", "red"), (elsewhere / "b.png", "blue")):
        path.write_bytes(picture(colour))
    with closing(PictureServer()) as pictures:
        photos = ["a.png", str(elsewhere / "b.png"), f"{pictures.url}/c.png"]
        write_rows(tmp_path / "in.jsonl", [{"input": "What is it?", "photo": photo} for photo in photos])
        for allowed, completed in (
            ("", [True, False, False]),
            (f"--image_folder {elsewhere} --web_images", [True] * 3),
        ):
            infer(f"--modality vlm --image_input_column photo {allowed}")
            assert [part["type"] for part in server.prompts[0]] == ["image_url", "text"]
            assert [row["inference_completed"] for row in read_rows(tmp_path / "in_output.jsonl")] == completed


def test_vllm_is_started_with_the_options(infer, tmp_path):
    vllm = FakeVllm(tmp_path / "vllm")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    infer("--dtype bfloat16", "vllm --max_model_len 512 --enable_prefix_caching False", "model", env=vllm.env)
    command = " ".join(vllm.starts[0]["argv"])
    assert all(flag in command for flag in ("--dtype bfloat16", "--max-model-len 512", "--no-enable-prefix-caching"))
    assert read_rows(tmp_path / "in_output.jsonl")[1]["output"] == ["echo four"]


def test_hf_classifies_in_batches_of_the_given_size_as_transformers_does(infer, tmp_path, monkeypatch):
    import torch
    import transformers

    labels = {"id2label": {0: "no", 1: "yes"}}
    folder = save_untrained(tmp_path / "clf", "bert", "AutoModelForSequenceClassification", **SMALL, **labels)
    texts = ["one", "two", "six", "ten", "red"]
    write_rows(tmp_path / "in.jsonl", [{"input": text} for text in texts])
    kind, batches = transformers.BertForSequenceClassification, []
    forward = kind.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            kind, "forward", lambda *a, **inputs: batches.append(len(inputs["input_ids"])) or forward(*a, **inputs)
        )
        infer("--output_logits_column scores --dtype float32", "hf --model_kind clf --batch_size 2", folder)
    assert max(batches) == 2
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder)
    for text, row in zip(texts, read_rows(tmp_path / "in_output.jsonl"), strict=True):
        with torch.no_grad():
            [logits] = model(**tokenizer(text, return_tensors="pt")).logits
        assert row["scores"] == pytest.approx(logits.tolist(), abs=1e-4)
        assert row["output"] == [labels["id2label"][int(logits.argmax())]]


def test_hf_generates_and_infer_batch_size_reports_a_size_without_writing(infer, tmp_path, monkeypatch):
    from rowmill.pipeline.tuning import tune_job

    folder = save_untrained(tmp_path / "gen", "llama", **SMALL)
    monkeypatch.setattr("rowmill.pipeline.tuning.tune_job", lambda job, most: tune_job(job, most, seconds=0))
    printed = infer("--max_new_tokens 3", "infer_batch_size --batch_size_high 2 --model_kind gen", folder)
    assert re.search(r"Largest batch .*: 2 or more\nFastest batch size: [12]\.", printed)
    assert not (tmp_path / "in_output.jsonl").exists()
    assert "2 answers reached max_tokens" in infer("--max_new_tokens 3", "hf", folder)
    assert [len(row["output"]) for row in read_rows(tmp_path / "in_output.jsonl")] == [1, 1]
