"""Where a model runs, in what precision and in which batches."""

import pytest
import torch
from gpu import seeded
from gpu.cases import CLASSIFY, GENERATE, TEXTS

from rowmill.errors import BadJob, EngineDown


def test_by_default_a_gpu_is_used_in_the_models_own_precision_and_a_cpu_in_float32(
    ask, saved, device, computed_in, monkeypatch
):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    ask(saved(seeded.decoder, dtype=torch.bfloat16), TEXTS, {"device": "auto", "dtype": "auto"}, **GENERATE)
    assert computed_in == {(device, torch.bfloat16 if device == "cuda" else torch.float32)}


def test_a_gpu_that_is_not_there_is_refused(ask, saved):
    with pytest.raises(BadJob, match=r"sees \w+ cuda device"):
        ask(saved(seeded.decoder), TEXTS, {"device": f"cuda:{torch.cuda.device_count()}"}, **GENERATE)


@pytest.mark.parametrize(
    ("model", "fields", "most"),
    [
        (seeded.decoder, {"sampling": {"max_tokens": 1}}, {"cpu": 64, "cuda": 256}),
        (seeded.classifier, CLASSIFY, {"cpu": 256, "cuda": 1024}),
    ],
    ids=["generate", "classify"],
)
def test_short_rows_go_in_the_devices_largest_batches(ask, saved, device, batches, model, fields, most):
    rows = [{"text": f"{number:04}"} for number in range(3 * most[device])]
    ask(saved(model), rows, **fields)
    assert max(batch.rows for batch in batches) == most[device]
    assert sum(batch.rows for batch in batches) == len(rows)


def test_a_run_that_a_device_fault_stops_goes_on_from_its_stored_answers(
    ask, saved, tmp_path, batches, before_each_layer
):
    faults = [torch.AcceleratorError("CUDA error: an illegal memory access was encountered")]

    def fail_once(layer, values):
        if len(batches) == 3 and faults:
            raise faults.pop()

    def run():
        return ask(saved(seeded.classifier), TEXTS, {"batch_size": 4}, store=str(tmp_path / "store"), **CLASSIFY)

    before_each_layer(torch.nn.Linear, fail_once)
    with pytest.raises(EngineDown, match="stored answers are kept"):
        run()
    assert run().manifest["requests"]["asked"] == len(TEXTS) - batches[0].rows - batches[1].rows
