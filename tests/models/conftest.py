"""Tiny models, built once. A test that changes one copies its folder first."""

import pytest

from rowmill.engines import warm
from support.models import SENTENCES, SMALL, save_untrained


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_untrained(tmp_path_factory.mktemp("tiny"), "llama", **SMALL)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_untrained(tmp_path_factory.mktemp("encoder"), "bert", "AutoModel", SENTENCES, **SMALL)


@pytest.fixture(scope="session")
def sentence_model(tmp_path_factory, encoder):
    """`encoder` with pooling and a dense layer, saved by sentence-transformers."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    folder = tmp_path_factory.mktemp("sentences")
    modules = [Transformer(str(encoder)), Pooling(32), Dense(32, 8)]
    SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def release_after_module():
    yield
    warm.release()


@pytest.fixture
def before_each_pass(monkeypatch):
    """Calls a function with the token ids of each pass through `tiny`."""
    import transformers

    def install(function):
        forward = transformers.LlamaModel.forward

        def watched(self, input_ids, **others):
            function(input_ids)
            return forward(self, input_ids, **others)

        monkeypatch.setattr(transformers.LlamaModel, "forward", watched)

    return install
