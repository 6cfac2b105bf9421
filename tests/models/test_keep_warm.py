import asyncio
import dataclasses
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import transformers

from rowmill.engines import warm
from rowmill.engines.transformers.tuning import Tuner
from rowmill.errors import BadJob, EngineDown
from rowmill.store.answers import Answer
from rowmill.types import Model
from support.models import SMALL, ask, engine_for, request, save_untrained, settings_for, texts

PROMPT = [{"prompt": "Hi"}]
SHORT = {"max_tokens": 4}


@pytest.fixture(autouse=True)
def loads(monkeypatch):
    """A weak reference to a weight of each model that has been loaded."""
    weights = []
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def watched(cls, *arguments, **settings):
        loaded = from_pretrained(cls, *arguments, **settings)
        network = loaded[0] if isinstance(loaded, tuple) else loaded
        weights.append(weakref.ref(next(network.parameters()).untyped_storage()))
        return loaded

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(watched))
    yield weights
    warm.release()


def in_memory(loads):
    return [weight() is not None for weight in loads]


def was_warm(model, **fields):
    async def enter():
        async with engine_for(model, **fields) as engine:
            return engine.was_warm

    return asyncio.run(enter())


def stored(model, bodies, **fields):
    return [Answer.of(reply) for reply in ask(model, bodies, **fields)]


def test_other_requests_are_served_by_the_loaded_weights(tiny, loads, caplog):
    caplog.set_level(logging.INFO, "rowmill")
    changes = [
        {},
        {"sampling": {"max_tokens": 2, "temperature": 1.0}},
        {"output_schema": {"type": "object"}},
        {"engine_options": {"batch_size": 2, "threads": 1, "max_model_len": 16}},
    ]
    warm_starts = [was_warm(tiny, keep_warm=True, **{"sampling": SHORT} | change) for change in changes]
    assert warm_starts == [False, True, True, True]
    assert (len(loads), caplog.messages) == (1, ["Loading the model."])


@pytest.mark.parametrize(
    ("pinned", "fields"),
    [
        ({"revision": "another"}, {}),
        ({"identity": {"folder": "edited"}}, {}),
        ({}, {"mode": "embed"}),
        ({}, {"engine_options": {"dtype": "bfloat16"}}),
        ({}, {"engine_options": {"device": "cpu"}}),
        ({}, {"engine_options": {"attn_implementation": "eager"}}),
        ({}, {"engine_options": {"trust_remote_code": True}}),
    ],
    ids=lambda change: str(change or ""),
)
def test_what_changes_the_weights_loads_them_again_and_frees_the_old_ones(tiny, loads, pinned, fields):
    model = Model("transformers", str(tiny), "digest", is_folder=True, identity={"folder": "digest"})
    ask(model, [], keep_warm=True, sampling=SHORT)
    fields = fields if "mode" in fields else fields | {"sampling": SHORT}
    assert not was_warm(dataclasses.replace(model, **pinned), keep_warm=True, **fields)
    assert in_memory(loads) == [False, True]


def test_a_run_without_keep_warm_frees_the_kept_model_and_then_its_own(tiny, encoder, loads):
    ask(tiny, [], keep_warm=True, sampling=SHORT)

    async def run():
        async with engine_for(encoder, mode="embed"):
            assert in_memory(loads) == [False, True]

    asyncio.run(run())
    assert in_memory(loads) == [False, False]


def test_two_runs_never_load_at_once(tiny, monkeypatch):
    both_loading = threading.Barrier(2)
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def waiting_for_the_other(cls, *arguments, **settings):
        with suppress(threading.BrokenBarrierError):
            both_loading.wait(1)
        return from_pretrained(cls, *arguments, **settings)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(waiting_for_the_other))
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: stored(tiny, PROMPT, sampling=SHORT), range(2))
    assert (both_loading.broken, first) == (True, second)


def test_the_tuner_frees_the_kept_model_and_then_its_own(tiny, encoder, loads):
    ask(encoder, [], keep_warm=True, mode="embed")
    tuner = Tuner(*settings_for(tiny, sampling=SHORT), longest=[], typical=[request({"prompt": [5] * 6})])
    assert in_memory(loads) == [False, True]
    assert (tuner.longest_tokens, tuner.largest(2)) == (10, 2)
    assert [timing.batch_size for timing in tuner.timings(2, seconds=0)] == [1, 2, None]
    tuner.close()
    assert in_memory(loads) == [False, False]


def test_a_refused_job_leaves_the_model_warm_and_its_traceback_does_not_outlast_release(tiny, loads):
    ask(tiny, [], keep_warm=True, sampling=SHORT)
    with pytest.raises(BadJob, match="leaves no room") as kept_as_by_a_notebook:
        ask(tiny, [], keep_warm=True, sampling={"max_tokens": 128})
    assert was_warm(tiny, keep_warm=True, sampling=SHORT)
    warm.release()
    assert kept_as_by_a_notebook.tb is not None
    assert in_memory(loads) == [False]


def test_a_sentence_transformers_model_forgets_the_last_runs_length_and_is_freed(sentence_model, loads):
    bodies = [{"text": "The river turns the wheel, and the wheel turns the stones."}]
    expected = stored(sentence_model, bodies, mode="embed")
    loads.clear()
    cut = {"truncate": True, "engine_options": {"max_model_len": 4}}
    assert stored(sentence_model, bodies, mode="embed", keep_warm=True, **cut) != expected
    loaded = len(loads)
    assert stored(sentence_model, bodies, mode="embed", keep_warm=True) == expected
    warm.release()
    assert in_memory(loads) == [False] * loaded


def test_a_padding_token_chosen_for_one_run_does_not_hide_the_next_runs_last_token(tmp_path):
    auto_class = "AutoModelForSequenceClassification"
    folder = save_untrained(tmp_path, "llama", auto_class, **SMALL, pad_token_id=None)
    ends_with_token_0 = [{"text": "A mill<|endoftext|>"}]
    expected = stored(folder, ends_with_token_0, mode="classify", keep_warm=True)
    warm.release()
    other = stored(folder, [{"text": "A mill"}], mode="classify", keep_warm=True)
    assert stored(folder, ends_with_token_0, mode="classify", keep_warm=True) == expected != other


def test_the_models_own_end_token_still_ends_an_answer_in_a_later_run(tmp_path):
    folder = save_untrained(tmp_path, "llama", **SMALL)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(2048))}}}')
    replies = [ask(folder, PROMPT, keep_warm=True, sampling=SHORT)[0] for _ in range(2)]
    assert [(reply.finish_reason, reply.completion_tokens) for reply in replies] == [("stop", 1)] * 2


def interrupt_a_batch(model, before_each_pass, *, ends_at_once):
    """Leaves the engine during a pass. Returns the event that lets the pass go on, and the thread that it runs in."""
    started, go_on, threads = threading.Event(), threading.Event(), []

    def stall(ids):
        if not started.is_set():
            threads.append(threading.current_thread())
            started.set()
            go_on.wait(60)

    async def run():
        async with engine_for(model, keep_warm=True, sampling={"max_tokens": 100}) as engine:
            reply = asyncio.create_task(engine.infer(request(PROMPT[0])))
            await asyncio.to_thread(started.wait, 60)
            if ends_at_once:
                asyncio.get_running_loop().call_soon(go_on.set)
        with pytest.raises(EngineDown):
            await reply

    before_each_pass(stall)
    asyncio.run(run())
    return go_on, threads[0]


def test_an_interrupted_run_leaves_a_model_that_answers_as_before(tiny, before_each_pass, loads):
    expected = texts(ask(tiny, PROMPT, keep_warm=True, sampling=SHORT))
    interrupt_a_batch(tiny, before_each_pass, ends_at_once=True)
    assert texts(ask(tiny, PROMPT, keep_warm=True, sampling=SHORT)) == expected
    assert len(loads) == 1


def test_a_model_that_is_still_computing_is_not_shared_with_the_next_run(tiny, before_each_pass, loads, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rowmill.engines.transformers.engine._STOP_SECONDS", 0)
        go_on, thread = interrupt_a_batch(tiny, before_each_pass, ends_at_once=False)
    assert not was_warm(tiny, keep_warm=True, sampling=SHORT)
    go_on.set()
    thread.join()
    assert in_memory(loads) == [False, True]


def test_a_model_on_a_broken_device_is_not_kept(tiny, before_each_pass, loads):
    def broken(ids):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    before_each_pass(broken)
    with pytest.raises(EngineDown, match="illegal memory access"):
        ask(tiny, PROMPT, keep_warm=True, sampling=SHORT)
    assert in_memory(loads) == [False]


def test_a_model_whose_loading_was_interrupted_is_freed_when_it_arrives(tiny, loads, monkeypatch):
    started, go_on, threads = threading.Event(), threading.Event(), []
    evaluate = torch.nn.Module.eval

    def stall(network):
        threads.append(threading.current_thread())
        started.set()
        go_on.wait(60)
        return evaluate(network)

    async def run():
        entering = asyncio.create_task(engine_for(tiny, keep_warm=True, sampling=SHORT).__aenter__())
        await asyncio.to_thread(started.wait, 60)
        entering.cancel()
        await asyncio.wait([entering])

    monkeypatch.setattr(transformers.PreTrainedModel, "eval", stall)
    asyncio.run(run())
    go_on.set()
    threads[0].join()
    assert in_memory(loads) == [False]
