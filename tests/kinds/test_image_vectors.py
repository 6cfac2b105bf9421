"""`image_column` in the modes classify and embed, as far as it needs no model."""

import json

import pytest
from aiohttp import web

from rowmill import BadJob
from support.fake_vllm import FakeVllm
from support.pictures import data_url, picture

FIELDS = {"mode": "embed", "image_column": "image", "prompt": None, "checks": {"max_failed_fraction": 1}}
RED = data_url(picture("red"))


@pytest.fixture(autouse=True)
def vectors(server):
    """A vector says whether the server got an image."""
    server.fault = lambda body: web.json_response({"data": [{"embedding": [float("messages" in body)]}]})


def test_a_server_gets_each_image_once_as_a_message(run):
    (run.folder / "red.png").write_bytes(picture("red"))
    run([{"image": cell} for cell in (RED, "red.png", None, "gone.png", json.dumps([RED, RED]))], **FIELDS)
    [body] = run.server.bodies
    assert body["messages"] == [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": RED}}]}]
    kinds = [row["output_error"] and row["output_error"].partition(":")[0] for row in run.rows]
    assert kinds == [None, None, "empty", "missing image", "invalid input"]


def test_a_step_inherits_the_images_unless_it_names_text(run):
    steps = [{"name": "seen"}, {"name": "read", "input_column": "text"}, {"name": "told", "prompt": "{{ text }}!"}]
    run([{"image": RED, "text": "red"}], steps=steps, truncate=True, **FIELDS)
    assert [run.rows[0][name] for name in ("seen", "read", "told")] == [[1], [0], [0]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "{{ text }}"}, "prompt is for text"),
        ({"truncate": True}, "truncate is for text"),
        ({"batch": True}, "Batch APIs do not take image_column in mode embed"),
    ],
)
def test_what_would_be_ignored_is_refused(run, fields, message):
    with pytest.raises(ValueError, match=message):
        run.job(**FIELDS | fields)


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        ({"architectures": ["Dinov2Model"]}, {}, "set engine to transformers"),
        ({"architectures": ["ViTForImageClassification"]}, {"mode": "classify"}, "set engine to transformers"),
        ({"architectures": ["CLIPModel"], "vision_config": {}}, {"mode": "classify"}, "not trained to classify images"),
    ],
)
def test_vllm_is_not_started_for_a_model_that_it_would_misuse(run, monkeypatch, config, fields, message):
    vllm, model = FakeVllm(run.folder / "vllm"), run.folder / "model"
    monkeypatch.setenv("ROWMILL_VLLM", vllm.env["ROWMILL_VLLM"])
    model.mkdir()
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadJob, match=message):
        run([{"image": RED}], url=None, engine="vllm", model=model, **FIELDS | fields)
    assert vllm.starts == []
