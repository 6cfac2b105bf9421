"""The managed engine's supervision, against a stand-in that can be made to die. Real vLLM is in tests/services."""

import asyncio
import json
import logging
import os
import stat
from dataclasses import replace
from pathlib import Path

import pytest

import rowmill
from rowmill import BadJob, Job, RowmillError
from rowmill.engines import pinning
from rowmill.engines.http import HttpClient
from rowmill.engines.vllm.server import VllmServer
from rowmill.errors import RetryLater
from support.hub import fake_hub
from support.processes import start_rowmill, wait_for
from support.rows import reviews, write_rows

CHAT = {"config.json": "{}", "chat_template.jinja": "{{ messages }}"}
DEEPSEEK = {"config.json": json.dumps({"architectures": ["DeepseekV32ForCausalLM"]})}
SCHEMA = {"type": "object", "properties": {"mood": {"type": "string"}}}


@pytest.fixture
def hub(tmp_path):
    with fake_hub(tmp_path / "hub") as fake:
        yield fake


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


@pytest.fixture
def managed(run, vllm, model):
    return lambda rows=None, **fields: run(rows, **{"url": None, "model": model} | fields)


def test_options_pass_through_and_a_stored_rerun_starts_nothing(managed, vllm, model, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    options = {"tensor_parallel_size": 2, "enable_prefix_caching": False, "hf_overrides": {"a": 1}}
    options |= {"lora_modules": [f"tuned={model}"], "hf_token": "hf_secret_value"}
    assert managed(engine_options=options)["model"]["engine"] == "vllm"
    managed(engine_options=options | {"tensor_parallel_size": 4})
    (start,) = vllm.starts
    line = " ".join(start["argv"])
    for flag in ("--tensor-parallel-size 2", "--no-enable-prefix-caching", '--hf-overrides {"a": 1}', "--enable-lora"):
        assert flag in line
    assert ("hf_secret_value" in line, start["env"]["HF_TOKEN"]) == (False, "hf_secret_value")
    assert start["env"]["VLLM_NO_USAGE_STATS"] == "1"
    assert {body["model"] for body in vllm.bodies} == {"tuned"}


def test_a_local_model_and_an_adapter_are_known_by_their_content(managed, model, tmp_path):
    adapter = tmp_path / "adapter.safetensors"
    adapter.write_text("one")
    options = {"lora_modules": f"tuned={adapter}"}
    managed(engine_options=options)
    moved = model.rename(tmp_path / "moved")
    assert managed(model=moved, engine_options=options)["rows"]["inferred"] == 0
    for changed in (moved / "model.safetensors", adapter):
        changed.write_text("two")
        assert managed(model=moved, engine_options=options)["rows"]["inferred"] == 20


def test_the_cause_from_its_log_is_shown_when_it_will_not_start(managed):
    with pytest.raises(RowmillError, match=r"did not start(.|\n)*No available memory") as raised:
        managed(engine_options={"quantization": "unknown"})
    assert "See root cause" not in str(raised.value)


def test_a_missing_vllm_names_the_extra(managed, monkeypatch):
    monkeypatch.setattr("rowmill.engines.vllm.server.find_vllm", lambda: None)
    with pytest.raises(BadJob, match=r"\[vllm\]"):
        managed(engine="vllm")


@pytest.mark.parametrize("fault", ["ONCE", "HANG"])
def test_a_crash_or_a_freeze_costs_a_restart_and_no_row(managed, vllm, fault):
    manifest = managed([*reviews(30), {"text": f"review 2 {fault}"}], request_timeout=3)
    assert (manifest["rows"]["inferred"], len(vllm.starts)) == (31, 2)


def test_a_row_that_kills_it_every_time_is_found_and_fails_alone(managed, run, vllm):
    rows = [*reviews(200), {"text": "review 11 POISON"}]
    assert managed(rows)["rows"]["failed"] == 1
    assert "illegal memory access" in run.rows[-1]["output_error"]
    assert len(vllm.starts) == 5


def test_a_request_on_a_client_that_a_restart_has_closed_is_only_retried(server):
    async def too_late():
        async with HttpClient([server.url]) as client:
            pass
        await client.send("/health")

    with pytest.raises(RetryLater):
        asyncio.run(too_late())


def test_restarts_are_bounded(managed, vllm):
    with pytest.raises(RowmillError, match="vLLM died 2 times"):
        managed([{"text": "POISON"}], engine_options={"max_restarts": 1})
    assert len(vllm.starts) == 2


def test_its_socket_is_private_and_it_dies_with_a_killed_run(vllm, model, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", reviews(20))
    args = ["run", "--input", source, "--input-column", "text", "--model", model, "--no-prefect"]
    with start_rowmill(*args, env={"FAKE_VLLM_DELAY": "600"}) as process:
        wait_for(lambda: vllm.bodies)
        argv = vllm.starts[0]["argv"]
        folder = Path(argv[argv.index("--uds") + 1]).parent
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.getuid())
        assert len(vllm.living()) == 2
        process.kill()
    wait_for(lambda: not vllm.living() and not folder.exists(), 30)


def test_more_connections_than_its_backlog_holds_wait_their_turn(managed, vllm, monkeypatch, caplog):
    monkeypatch.setenv("FAKE_VLLM_BACKLOG", "8")
    managed(reviews(400), engine_options={"data_parallel_size": 4})
    assert (len(vllm.starts), sorted(vllm.prompts)) == (1, sorted(row["text"] for row in reviews(400)))
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_an_answer_may_take_longer_than_request_timeout_while_its_tokens_come(managed, run, vllm):
    managed([{"text": "SLOW"}], request_timeout=1.5, engine_options={"max_restarts": 0})
    assert (run.answers, len(vllm.starts)) == (["echo SLOW"], 1)


def test_a_download_is_progress_and_vllm_is_not_left_to_time_it_out(managed, vllm, hub, monkeypatch, caplog):
    hub.push("someone/big", CHAT)
    monkeypatch.setenv("FAKE_VLLM_DOWNLOADS", str(hub.cache / "models--someone--big" / "blobs" / "a.incomplete"))
    # The clock starts once the stand-in has, however long that takes.
    monkeypatch.setattr("rowmill.engines.vllm.server._SILENT_START_SECONDS", 2)
    relay_log = VllmServer.relay_log
    monkeypatch.setattr(VllmServer, "relay_log", lambda server: relay_log(server) or not vllm.starts)
    with caplog.at_level(logging.INFO, "rowmill"):
        assert managed(model="someone/big")["rows"]["inferred"] == 20
    assert "Downloading someone/big" in caplog.text
    assert int(vllm.starts[0]["env"]["VLLM_ENGINE_READY_TIMEOUT_S"]) >= 24 * 3600


@pytest.mark.parametrize(
    ("options", "address"),
    [
        ({"data_parallel_size": 2}, "127.0.0.1"),
        ({"data_parallel_size": 2, "data_parallel_backend": "ray"}, None),
        ({"data_parallel_size": 2, "data_parallel_address": "head.invalid"}, None),
    ],
)
def test_only_a_vllm_on_one_machine_is_held_to_loopback(managed, vllm, monkeypatch, options, address):
    monkeypatch.delenv("VLLM_HOST_IP")
    managed(engine_options=options)
    assert vllm.starts[0]["env"].get("VLLM_HOST_IP") == address


def test_an_answer_that_the_context_cut_off_fails_its_row_and_is_not_stored(managed, run, vllm):
    job = {"engine_options": {"max_model_len": 20}, "checks": {"max_failed_fraction": 1}}
    rows = [{"text": " ".join(["word"] * words)} for words in (3, 9, 15)]
    managed(rows, sampling={"max_tokens": 12}, **job)
    assert [row["output_finish_reason"] for row in run.rows] == ["stop", "stop", None]
    assert run.rows[2]["output_error"].startswith("too long: the prompt takes 15 of the context's 20 tokens")
    assert managed(sampling={"max_tokens": 12}, **job)["requests"]["asked"] == 1
    managed(sampling={"max_tokens": 5}, **job)
    assert [row["output_finish_reason"] for row in run.rows] == ["stop", "length", "length"]


def backends(vllm):
    return [json.loads(config)["backend"] for config in vllm.flags("--structured-outputs-config")]


def test_a_schema_that_guidance_refuses_for_a_tokenizer_gets_the_next_backend_and_stays_warm(
    run, vllm, model, monkeypatch
):
    monkeypatch.setenv("FAKE_VLLM_REFUSES", "guidance")
    for prompt in ("a {{ text }}", "b {{ text }}"):
        job = run.job(url=None, model=model, output_schema=SCHEMA, prompt=prompt)
        assert rowmill.run(job, keep_warm=True, progress=False).manifest["rows"]["inferred"] == 20
    rowmill.release()
    assert backends(vllm) == ["guidance", "xgrammar"]


def test_guidance_is_used_where_it_can_be_and_not_started_where_it_cannot(managed, vllm):
    managed(output_schema=SCHEMA)
    managed(output_schema=SCHEMA | {"propertyNames": {"pattern": "^[a-z]+$"}})
    managed(output_schema=SCHEMA, tools=[{"name": "add"}], engine_options={"tool_call_parser": "hermes"})
    assert backends(vllm) == ["guidance", "xgrammar", "xgrammar"]


def test_tools_are_refused_without_a_parser_for_their_calls(managed):
    with pytest.raises(BadJob, match=r"Set engine_options\.tool_call_parser"):
        managed(tools=[{"name": "add"}])


def test_a_schema_that_no_backend_takes_stops_the_run_before_any_row(managed, vllm, monkeypatch):
    monkeypatch.setenv("FAKE_VLLM_REFUSES", "guidance xgrammar auto")
    with pytest.raises(BadJob, match=r"output_schema: .*Grammar error in auto"):
        managed(output_schema=SCHEMA)
    assert not any("review" in prompt for prompt in vllm.prompts)


def test_the_value_of_a_named_option_is_in_the_key_and_a_credential_is_not(managed, vllm, monkeypatch):
    options = {"quantization": "env:Q", "hf_token": "env:SECRET", "extra_body": {"api_key": "env:SECRET"}}

    def inferred(quantization, credential):
        monkeypatch.setenv("Q", quantization)
        monkeypatch.setenv("SECRET", credential)
        return managed(engine_options=options)["rows"]["inferred"]

    assert [inferred(quantization, "first-secret") for quantization in ("fp8", "awq")] == [20, 20]
    assert inferred("fp8", "next-secret") == 0
    assert vllm.flags("--quantization") == ["fp8", "awq"]
    assert (vllm.starts[0]["env"]["HF_TOKEN"], vllm.bodies[0]["api_key"]) == ("first-secret", "first-secret")


def test_a_hub_models_commit_is_pinned_until_fresh_moves_it(managed, vllm, hub):
    first = hub.push("someone/model", CHAT)
    managed(model="someone/model")
    second = hub.push("someone/model", CHAT)
    assert managed(reviews(21), model="someone/model")["rows"]["inferred"] == 1
    assert managed(model="someone/model", fresh=True)["model"]["revision"] == second
    assert vllm.flags("--revision") == vllm.flags("--tokenizer-revision") == [first, first, second]


def test_hf_token_opens_a_private_model_and_stored_answers_need_none(managed, hub, monkeypatch):
    hub.push("someone/private", CHAT, token="hf_the_token")
    with pytest.raises(RowmillError, match="someone/private"):
        managed(model="someone/private")
    monkeypatch.setenv("MINE", "hf_the_token")
    job = {"model": "someone/private", "engine_options": {"hf_token": "env:MINE"}}
    assert managed(**job)["rows"]["inferred"] == 20
    monkeypatch.delenv("MINE")
    assert managed(**job)["rows"]["reused"] == 20


def test_a_separate_tokenizer_has_its_own_commit_and_decides_on_chat(managed, vllm, hub):
    weights = hub.push("someone/weights", {"config.json": "{}"})
    tokenizer = hub.push("other/tokenizer", {"tokenizer_config.json": '{"chat_template": "{{ messages }}"}'})
    job = {"model": "someone/weights", "engine_options": {"tokenizer": "other/tokenizer"}}
    managed(**job)
    moved = hub.push("other/tokenizer", {"tokenizer_config.json": '{"chat_template": "new {{ messages }}"}'})
    assert managed(reviews(21), **job)["rows"]["inferred"] == 1
    job["engine_options"]["tokenizer_revision"] = "main"
    assert managed(**job)["rows"]["inferred"] == 21
    assert vllm.flags("--revision") == [weights] * 3
    assert vllm.flags("--tokenizer-revision") == [tokenizer, tokenizer, moved]
    assert all("messages" in body for body in vllm.bodies)


def test_answers_stored_without_a_tokenizers_commit_serve_until_it_moves(managed, run, vllm, hub, monkeypatch):
    commit = hub.push("other/tokenizer", CHAT)
    job, pin = {"engine_options": {"tokenizer": "other/tokenizer"}}, pinning._loaded_model

    def as_the_first_release(*args):
        model = pin(*args)
        return replace(model, identity=model.identity | {"options": {"tokenizer": "other/tokenizer"}})

    with monkeypatch.context() as patch:
        patch.setattr(pinning, "_loaded_model", as_the_first_release)
        managed(**job)
    assert managed(reviews(21), **job)["rows"]["inferred"] == 1
    assert vllm.flags("--tokenizer-revision")[-1] == commit
    hub.push("other/tokenizer", {"tokenizer_config.json": '{"chat_template": "new {{ messages }}"}'})
    (pinned,) = run.store.glob("pins/*.json")
    pinned.unlink()
    assert managed(**job)["rows"]["inferred"] == 21


@pytest.mark.parametrize(("name", "field"), [("m/Mistral-7B-v0.3", "prompt"), ("m/Mistral-7B-Instruct", "messages")])
def test_mistrals_tokenizer_does_not_make_a_base_model_a_chat_model(managed, vllm, hub, name, field):
    hub.push(name, {"config.json": "{}"})
    managed(model=name, engine_options={"tokenizer_mode": "mistral"})
    assert all(field in body for body in vllm.bodies)


def test_a_gguf_file_is_known_by_all_of_its_shards(managed, vllm, hub, tmp_path):
    commit = hub.push("someone/original", CHAT)
    first, second, other = (tmp_path / f"m-{part}.gguf" for part in ("00001-of-00002", "00002-of-00002", "Q8_0"))
    for file in (first, second, other):
        file.write_text("one")
    job = {"model": first, "engine_options": {"tokenizer": "someone/original"}}
    managed(**job)
    for changed, inferred in ((other, 0), (second, 20)):
        changed.write_text("two")
        assert managed(**job)["rows"]["inferred"] == inferred
    assert (vllm.starts[0]["argv"][1], vllm.flags("--revision")[0]) == (str(first), commit)
    assert "messages" in vllm.bodies[0]


@pytest.mark.parametrize(
    ("name", "engine", "remedy"),
    [
        ("Qwen/Qwen3-0.6B-GGUF:Q8_0", "vllm", "Download the .gguf file"),
        ("someone/model/m.gguf", "vllm", "Download the .gguf file"),
        ("here.gguf", "vllm", "Set engine_options.tokenizer"),
        ("here.gguf", "transformers", "Set engine to vllm"),
        ("s3://bucket/model", "transformers", "Set engine to vllm"),
    ],
)
def test_weights_that_cannot_be_loaded_are_refused_for_what_they_are(
    managed, hub, tmp_path, monkeypatch, name, engine, remedy
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here.gguf").write_text("GGUF")
    with pytest.raises(BadJob, match=remedy):
        managed(model=name, engine=engine)


@pytest.mark.parametrize(("name", "field"), [("deepseek-ai/V3.2", "messages"), ("deepseek-ai/V3.2-Exp-Base", "prompt")])
def test_a_chat_model_whose_format_vllm_has_built_in_is_sent_messages(managed, vllm, hub, name, field):
    hub.push(name, DEEPSEEK)
    managed(model=name)
    assert all(field in body for body in vllm.bodies)


def test_an_older_pin_does_not_keep_such_a_model_a_base_model(managed, run, vllm, hub):
    hub.push("deepseek-ai/V3.2", DEEPSEEK)
    managed(model="deepseek-ai/V3.2", chat=False)
    (file,) = run.store.glob("pins/*.json")
    pin = json.loads(file.read_text())
    file.write_text(json.dumps({name: pin[name] for name in ("model", "revision", "commit", "chat_template")}))
    assert managed(model="deepseek-ai/V3.2")["rows"]["inferred"] == 20
    assert "messages" in vllm.bodies[-1]


def test_transformers_refuses_such_a_model_rather_than_send_it_plain_text(managed, hub):
    hub.push("deepseek-ai/V3.2", DEEPSEEK)
    with pytest.raises(BadJob, match="only vLLM has its format"):
        managed(model="deepseek-ai/V3.2", engine="transformers")


def test_a_token_classifier_is_refused_before_it_loads(managed, vllm, model):
    (model / "config.json").write_text(json.dumps({"architectures": ["BertForTokenClassification"]}))
    with pytest.raises(BadJob, match="BertForTokenClassification"):
        managed(mode="classify", engine_options={"convert": "classify"})
    assert vllm.starts == []


def test_a_job_file_finds_a_gguf_file_beside_it(tmp_path):
    (tmp_path / "m.gguf").touch()
    (tmp_path / "job.yaml").write_text("input: in.csv\nmodel: m.gguf\n")
    assert Job.from_file(tmp_path / "job.yaml").model == str(tmp_path / "m.gguf")


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Makes `nvidia-smi` list these lines, or fail for none."""

    def install(listed):
        command = tmp_path / "bin" / "nvidia-smi"
        command.parent.mkdir(exist_ok=True)
        command.write_text(f"#!/bin/sh\nprintf '{listed}\\n'\nexit {0 if listed else 9}\n")
        command.chmod(0o755)
        monkeypatch.setenv("PATH", f"{command.parent}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.mark.parametrize(
    ("listed", "options", "tokens", "mode"),
    [
        ("NVIDIA H100 80GB HBM3, 81559", {}, "16384", None),
        ("NVIDIA A100-SXM4-80GB, 81920", {}, "8192", None),
        ("NVIDIA H100 80GB HBM3, 81559\\nNVIDIA GB10, [N/A]", {}, "8192", None),
        ("", {}, None, "throughput"),
        ("NVIDIA L4, 23034", {"max-num-batched-tokens": 512}, "512", None),
        ("NVIDIA L4, 23034", {"config": "vllm.yaml"}, None, None),
    ],
)
def test_it_gets_the_offline_batch_size_unless_the_job_has_one(managed, vllm, gpus, listed, options, tokens, mode):
    gpus(listed)
    managed(engine_options=options)
    assert (vllm.flags("--max-num-batched-tokens"), vllm.flags("--performance-mode")) == ([tokens], [mode])


def test_it_starts_again_with_its_own_batch_size_and_no_size_is_in_a_key(managed, vllm, gpus, monkeypatch):
    monkeypatch.setenv("FAKE_VLLM_SMALL", "1")
    gpus("NVIDIA L4, 23034")
    assert managed()["rows"]["inferred"] == 20
    assert vllm.flags("--max-num-batched-tokens") == ["8192", None]
    gpus("")
    assert managed()["rows"]["inferred"] == 0


def test_the_context_is_fitted_to_the_cache_only_where_that_cannot_change_an_answer(managed, vllm):
    managed()
    managed(engine_options={"max_model_len": 100})
    managed(engine_options={"extra_body": {"truncate_prompt_tokens": -1}})
    managed(mode="embed", truncate=True)
    assert vllm.flags("--max-model-len") == ["-1", "100", None, None]


def test_a_fitted_context_is_told_and_an_answer_that_it_cuts_off_is_not_stored(managed, run, monkeypatch, caplog):
    rows = [{"text": "short"}, {"text": " ".join(["word"] * 19)}]
    monkeypatch.setenv("FAKE_VLLM_FITS", "20")
    managed(rows, checks={"max_failed_fraction": 1})
    assert "rows may take at most 20 tokens" in caplog.text
    assert [(row["output_error"] or "")[:8] for row in run.rows] == ["", "too long"]
    monkeypatch.delenv("FAKE_VLLM_FITS")
    rowmill.release()
    caplog.clear()
    assert managed(rows)["rows"]["inferred"] == 1
    assert "rows may take" not in caplog.text
