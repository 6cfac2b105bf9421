"""Running out of the device's memory, and giving it back."""

import gc
import weakref

import numpy as np
import pytest
import torch
from gpu import seeded
from gpu.cases import CASES

import rowmill
from rowmill.engines.transformers import devices
from rowmill.pipeline.tuning import tune_job
from support.rows import write_rows

# CUDA's allocator takes memory 20 MB at a time, so it needs larger numbers than a CPU has time for.
WIDTHS = {"cpu": 2048, "cuda": 65_536}
ROWS = [{"text": text} for text in seeded.texts(32, shortest=40, longest=50)]
NEVER_FITS = {"text": "a" * 2000}

each_mode = pytest.mark.parametrize(
    ("model", "fields", "column"),
    [
        (seeded.decoder, {"sampling": {"max_tokens": 2}}, "output"),
        (seeded.classifier, {"mode": "classify"}, "output_logits"),
    ],
    ids=["generate", "classify"],
)


@pytest.fixture
def wide(saved, device):
    """Saves a model whose memory goes to one wide layer."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    return lambda model: saved(model, intermediate_size=WIDTHS[device], **sizes)


@pytest.fixture
def leave_little_room(device, before_each_layer, monkeypatch, tmp_path):
    """After a call, torch's allocator refuses what goes past the room of 1,024 tokens in the wide layer."""
    room = 1024 * WIDTHS[device] * torch.float32.itemsize

    def on_cuda():
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)

    def on_cpu():
        """A container's limit tells the room. Passing a real one would kill the process."""
        (tmp_path / "limit").write_text(str(room))
        (tmp_path / "used").write_text("anon 0")
        monkeypatch.setattr(devices, "_CGROUPS", [(tmp_path / "limit", tmp_path / "used", "anon")])

        def allocate(layer, values):
            if 2 * values.nbytes * layer.out_features // layer.in_features > room:
                torch.empty(2**60, dtype=torch.uint8)

        before_each_layer(torch.nn.Linear, allocate)

    yield on_cuda if device == "cuda" else on_cpu
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)


def assert_same(rows, expected, column):
    if column == "output":
        assert [row[column] for row in rows] == [row[column] for row in expected]
    else:
        np.testing.assert_allclose([row[column] for row in rows], [row[column] for row in expected], atol=1e-3)


@each_mode
def test_a_batch_that_runs_out_of_memory_is_split_and_only_a_row_that_never_fits_fails(
    ask, wide, device, leave_little_room, caplog, model, fields, column
):
    folder = wide(model)
    expected = ask(folder, ROWS, {"batch_size": 4}, keep_warm=True, **fields).to_list()
    leave_little_room()
    result = ask(folder, [NEVER_FITS, *ROWS], {"batch_size": 64}, checks={"max_failed_fraction": 0.1}, **fields)
    failed, *rows = result.to_list()
    assert failed["output_error"].startswith("out of memory") and f"does not fit on {device}" in failed["output_error"]
    assert_same(rows, expected, column)
    assert "ran out of memory" in caplog.text


@each_mode
def test_batches_that_the_engine_sizes_stay_within_the_memory_that_the_process_may_take(
    ask, wide, leave_little_room, batches, caplog, model, fields, column
):
    folder = wide(model)
    expected = ask(folder, ROWS, {"batch_size": 4}, keep_warm=True, **fields).to_list()
    leave_little_room()
    batches.clear()
    assert_same(ask(folder, ROWS, **fields).to_list(), expected, column)
    assert 1 < max(batch.rows for batch in batches) < len(ROWS)
    assert "ran out of memory" not in caplog.text


def test_the_largest_batch_that_tune_reports_fits(ask, wide, device, leave_little_room, tmp_path, caplog):
    folder = wide(seeded.classifier)
    ask(folder, ROWS[:4], mode="classify", keep_warm=True)
    leave_little_room()
    job = {"input": str(write_rows(tmp_path / "in.jsonl", ROWS)), "model": str(folder), "mode": "classify"}
    options = {"device": device, "dtype": "float32"}
    report = tune_job(rowmill.Job(**job, input_column="text", engine="transformers", engine_options=options), seconds=0)
    assert report["largest_is_estimate"] == (device == "cpu")
    assert 1 < report["largest"] < len(ROWS)
    ask(folder, ROWS, {"batch_size": report["largest"]}, mode="classify")
    assert "ran out of memory" not in caplog.text


@pytest.mark.parametrize("name", CASES)
def test_keep_warm_holds_the_weights_on_the_device_and_release_gives_all_back(
    name, ask, saved, device, before_each_layer
):
    case, weights = CASES[name], weakref.WeakSet()
    before_each_layer(torch.nn.Linear, lambda layer, values: weights.add(layer.weight.untyped_storage()))

    def loads_the_model(**options):
        result = ask(saved(case.model), case.rows[:2], **case.fields, **options)
        return result.manifest["steps"][0]["loaded_model"]

    def taken():
        if device == "cuda":
            return len(weights), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        if weights:
            gc.collect()  # On a CPU, sentence-transformers' own small layers are left to the collector.
        return len(weights), 0, 0

    if device == "cuda":
        loads_the_model()  # cuBLAS keeps a workspace from its first use until the process ends.
    _, allocated, reserved = taken()
    assert [loads_the_model(keep_warm=True), loads_the_model()] == [True, False]
    assert {weight.device.type for weight in weights} == {device}
    rowmill.release()
    assert taken() == (0, allocated, reserved)
