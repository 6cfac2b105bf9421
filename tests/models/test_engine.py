import asyncio
import shutil
import threading

import pytest
import torch
import transformers

from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import BadJob, EngineDown
from support.models import SENTENCES, ask, engine_for, request, texts

BODIES = [{"prompt": [100 + row] * 10} for row in range(16)]
SHORT = {"max_tokens": 2}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"engine_options": {"tensor_parallel_size": 2}}, "has no option tensor_parallel_size"),
        ({"engine_options": {"batchsize": 2}}, "Did you mean batch_size"),
        ({"engine_options": {"dtype": "int4"}}, "dtype cannot be 'int4'.*bfloat16"),
        ({"engine_options": {"device": "gpu"}}, "Use auto, cpu, mps, cuda"),
        ({"engine_options": {"batch_size": 0}}, "batch_size cannot be 0"),
        ({"engine_options": {"mm_processor_kwargs": {"size": 1}}}, "no effect without image_column"),
        ({"mode": "embed", "engine_options": {"default_chat_template_kwargs": {"a": 1}}}, "no effect in mode embed"),
        ({"output_schema": {"type": "object"}, "sampling": {"ignore_eos": True}}, "ignore_eos would go on past"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_before_loading(fields, message):
    with pytest.raises(BadJob, match=message):
        engine_for("never/loaded", **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"engine_options": {"device": "cuda:99"}}, "device is cuda:99, but torch"),
        ({"engine_options": {"max_model_len": 129}}, "takes at most 128 tokens"),
        ({"sampling": {"max_tokens": 128}}, "leaves no room for a prompt"),
        ({"image_column": "image"}, "not a kind of model that can take images"),
    ],
)
def test_an_option_that_this_model_or_machine_cannot_honour_is_refused(tiny, fields, message):
    with pytest.raises(BadJob, match=message):
        ask(tiny, [], **{"sampling": SHORT} | fields)


def test_an_encoder_is_not_made_to_generate():
    with pytest.raises(BadJob, match="Did you mean mode classify or embed"):
        ask(SENTENCES, [])


def test_a_models_own_code_is_not_run_unless_the_job_trusts_it(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(BadJob, match="brings code of its own"):
        ask(tmp_path, [])


def test_torn_weights_stop_the_run_with_the_cause(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(EngineDown, match=r"transformers cannot load .*header"):
        ask(folder, [], sampling=SHORT)


def test_dtype_sets_the_precision_of_the_model(tiny):
    single, half = (
        ask(tiny, [{"text": "A mill"}], mode="embed", engine_options={"dtype": d})[0] for d in ("auto", "bf16")
    )
    single, half = (torch.from_numpy(reply.output.vector) for reply in (single, half))
    assert half.equal(half.bfloat16().float())
    assert not single.equal(single.bfloat16().float())


def test_a_batch_that_runs_out_of_memory_is_halved_for_good_and_loses_no_row(tiny, before_each_pass):
    expected = ask(tiny, BODIES * 3, sampling=SHORT)
    sizes = []

    def small_device(ids):
        if ids.shape[1] > 1:
            sizes.append(len(ids))
        if ids.numel() > 45:
            torch.empty(2**60, dtype=torch.uint8)

    before_each_pass(small_device)
    *answers, too_large = ask(
        tiny, [*BODIES * 3, {"prompt": [5] * 46}], sampling=SHORT, engine_options={"batch_size": 16}
    )
    assert answers == expected
    assert str(too_large).startswith("out of memory: a row of 48 tokens does not fit on")
    assert sizes[0] == 16
    assert max(sizes[len(sizes) // 2 :]) <= 4


def test_a_row_that_breaks_the_model_fails_alone(tiny, before_each_pass):
    def fragile(ids):
        if (ids == 105).any():
            raise IndexError("unlucky")

    before_each_pass(fragile)
    results = ask(tiny, BODIES, sampling=SHORT)
    failed = {row: str(result) for row, result in enumerate(results) if isinstance(result, Exception)}
    assert failed == {5: "model error: IndexError: unlucky"}


def test_a_broken_device_stops_the_run_and_blames_no_row(tiny, before_each_pass):
    def broken(ids):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    before_each_pass(broken)
    with pytest.raises(EngineDown, match="illegal memory access"):
        ask(tiny, BODIES, sampling=SHORT)


def test_a_row_that_has_ended_is_answered_while_its_batch_goes_on_and_leaving_stops_the_batch(tiny, before_each_pass):
    [first] = ask(tiny, BODIES[:1], sampling={"max_tokens": 1})
    sizes, leaving = [], threading.Event()

    def slow(ids):
        sizes.append(len(ids))
        if len(sizes) == 2:
            leaving.wait(60)

    async def run():
        async with engine_for(tiny, sampling={"max_tokens": 100, "stop": texts([first])}) as engine:
            quick, endless = (asyncio.create_task(engine.infer(request(body))) for body in BODIES[:2])
            assert (await quick).completion_tokens == 1
            asyncio.get_running_loop().call_soon(leaving.set)
        with pytest.raises(EngineDown):
            await endless

    before_each_pass(slow)
    asyncio.run(run())
    assert sizes == [2, 1]
    assert not [thread for thread in threading.enumerate() if thread.name in ("rowmill-model", "rowmill-tokenizer")]


def test_leaving_stops_a_sentence_transformers_model_at_its_next_layer(sentence_model, monkeypatch):
    layers, started, leaving = [], threading.Event(), threading.Event()
    forward = transformers.BertLayer.forward

    def slow(layer, *arguments, **others):
        layers.append(layer)
        started.set()
        leaving.wait(60)
        return forward(layer, *arguments, **others)

    async def run():
        async with engine_for(sentence_model, mode="embed") as engine:
            reply = asyncio.create_task(engine.infer(request({"text": "A mill"})))
            await asyncio.to_thread(started.wait, 60)
            asyncio.get_running_loop().call_soon(leaving.set)
        with pytest.raises(EngineDown):
            await reply

    monkeypatch.setattr(transformers.BertLayer, "forward", slow)
    asyncio.run(run())
    assert len(layers) == 1


def test_rows_of_like_length_go_together_and_the_oldest_is_never_passed_over():
    limits = BatchLimits(rows=3, tokens=250, padding=0.1)
    lengths = [10, 100, 11, 98, 500, 99, 10, 50, 10]
    assert [[lengths[row] for row in batch] for batch in limits.cut(lengths)] == [
        [500],
        [100, 99],
        [98],
        [50],
        [11, 10, 10],
        [10],
    ]
    assert limits.choose(lengths) == [2, 0, 6]
