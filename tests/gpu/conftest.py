"""These tests run on ROWMILL_TEST_DEVICE: CUDA in `make test-gpu`, and the CPU in `make test`."""

import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import rowmill


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("gpu"))


@pytest.fixture(scope="session", autouse=True)
def device():
    name = os.environ.get("ROWMILL_TEST_DEVICE", "cpu")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.fail(f"torch {torch.__version__} sees no CUDA device. `make test` runs these on the CPU.", pytrace=False)
    return name


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of one of the models in `seeded`, which is built once."""
    return functools.cache(lambda model, **settings: model(tmp_path_factory.mktemp(model.__name__), **settings))


@pytest.fixture
def ask(tmp_path, device):
    """`rowmill.run` on the device, in float32 and with a new store, unless it is told otherwise."""
    stores = (tmp_path / f"store-{number}" for number in itertools.count())

    def run(model, rows, engine_options=None, **fields):
        options = {"device": device, "dtype": "float32"} | (engine_options or {})
        usual = {"store": str(next(stores)), "input_column": "text", "engine": "transformers", "progress": False}
        return rowmill.run(input=rows, model=str(model), engine_options=options, **usual | fields)

    return run


@pytest.fixture
def before_each_layer():
    """Calls a function with each layer of this kind, in any model, and the tensor that it is about to take."""
    hooks = []

    def install(kind, function):
        def hook(layer, inputs):
            if isinstance(layer, kind):
                function(layer, inputs[0])

        hooks.append(register_module_forward_pre_hook(hook))

    yield install
    for hook in hooks:
        hook.remove()


@pytest.fixture
def computed_in(before_each_layer):
    """Each kind of device and dtype that a linear layer has worked in."""
    seen = set()
    before_each_layer(torch.nn.Linear, lambda layer, values: seen.add((values.device.type, values.dtype)))
    return seen


class Batch(NamedTuple):
    rows: int
    length: int


@pytest.fixture
def batches(before_each_layer):
    """The shape of each batch of tokens that has gone into a model of text."""
    from gpu.seeded import tokenizer

    seen, vocabulary = [], len(tokenizer())

    def note(layer, tokens):
        if layer.num_embeddings == vocabulary:
            seen.append(Batch(*tokens.shape))

    before_each_layer(torch.nn.Embedding, note)
    return seen
