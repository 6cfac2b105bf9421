"""Labels and vectors of images on transformers, judged by that library's own pipelines and models."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rowmill
from rowmill import BadJob, Job
from rowmill.pipeline.tuning import tune_job
from support.models import IMAGE_LABELS, IMAGE_VECTORS, SMALL
from support.pictures import picture

EXAMPLE = Path(__file__).parents[2] / "examples" / "image-labels"
FIELDS = {"image_column": "image", "engine": "transformers", "checks": {"max_failed_fraction": 1}}
PICTURES = [(EXAMPLE / "pictures" / "1.png").read_bytes(), picture("blue", size=(32, 96))]
SMALL_VISION = SMALL | {"image_size": 32, "patch_size": 16}


def opened(contents):
    return [Image.open(io.BytesIO(content)).convert("RGB") for content in contents]


@pytest.fixture
def encode(tmp_path):
    def go(model, mode, images=PICTURES, **fields):
        fields = FIELDS | {"model": model, "mode": mode, "store": tmp_path / "store"} | fields
        return rowmill.run(input=[{"image": one} for one in images], progress=False, **fields).to_list()

    return go


@pytest.fixture
def untrained(tmp_path):
    """Saves a tiny model, and gives it with its inputs for each of PICTURES."""
    import torch
    import transformers

    def make(family, auto_class="AutoModel", resize=True, **settings):
        torch.manual_seed(0)
        network = getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(family, **settings))
        network.save_pretrained(tmp_path / family)
        size = '"size": {"height": 32, "width": 32}'
        (tmp_path / family / "preprocessor_config.json").write_text(
            f'{{"image_processor_type": "ViTImageProcessor", {size}, "do_resize": {str(resize).lower()}}}'
        )
        processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / family)
        inputs = [processor(image, return_tensors="pt") for image in opened(PICTURES)]
        return tmp_path / family, network.eval().requires_grad_(False), inputs

    return make


def test_the_examples_labels_and_vectors_are_those_of_transformers_pipelines(tmp_path):
    import transformers

    select = ["path", "label", "label_probabilities", "vector"]
    rows = rowmill.run(EXAMPLE / "job.yaml", output=tmp_path / "out.parquet", select=select, progress=False).to_list()
    images = opened((EXAMPLE / "pictures" / row["path"]).read_bytes() for row in rows)
    best = [labels[0] for labels in transformers.pipeline("image-classification", model=IMAGE_LABELS)(images)]
    assert [row["label"] for row in rows] == [one["label"] for one in best]
    assert rows[1]["label"] == "envelope"
    assert [max(row["label_probabilities"]) for row in rows] == pytest.approx([one["score"] for one in best], abs=1e-4)
    vectors = transformers.pipeline("image-feature-extraction", model=IMAGE_VECTORS, pool=True)(images)
    np.testing.assert_allclose([[row["vector"]] for row in rows], vectors, atol=1e-3)


def test_a_classifier_embeds_with_its_class_token_and_not_an_untrained_pooler(encode, untrained):
    folder, network, inputs = untrained("vit", "AutoModelForImageClassification", **SMALL_VISION)
    expected = [network.vit(**one).last_hidden_state[0, 0] for one in inputs]
    np.testing.assert_allclose([row["output"] for row in encode(folder, "embed")], expected, atol=1e-4)


def test_clip_gives_the_vectors_that_it_compares_with_text_and_no_labels(encode, untrained):
    import torch

    folder, network, inputs = untrained("clip", text_config=SMALL, vision_config=SMALL_VISION, projection_dim=8)
    expected = [network(torch.tensor([[1, 2]]), **one).image_embeds[0] for one in inputs]
    np.testing.assert_allclose([row["output"] for row in encode(folder, "embed")], expected, atol=1e-5)
    with pytest.raises(BadJob, match="not trained to classify images"):
        encode(folder, "classify")


def test_images_of_unlike_sizes_are_not_padded_and_bad_ones_fail_alone(encode, untrained):
    shape = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    folder, network, inputs = untrained("resnet", resize=False, **shape)
    *rows, torn, thin = encode(folder, "embed", [*PICTURES, picture()[:-40], picture(size=(1, 5000))])
    expected = [network(**one).pooler_output.flatten() for one in inputs]
    np.testing.assert_allclose([row["output"] for row in rows], expected, atol=1e-4)
    assert torn["output_error"].startswith("broken image:") and "too thin" in thin["output_error"]


def test_half_precision_and_tune_take_images(encode, untrained, tmp_path):
    folder, *_ = untrained("vit", "AutoModelForImageClassification", **SMALL_VISION)
    exact, half = (encode(folder, "classify", engine_options={"dtype": dtype}) for dtype in ("float32", "bfloat16"))
    assert half[0]["output_logits"] == pytest.approx(exact[0]["output_logits"], abs=0.3)
    job = Job(input=[{"image": PICTURES[0]}], model=folder, mode="classify", output=tmp_path / "out.csv", **FIELDS)
    report = tune_job(job, max_batch_size=2, seconds=0)
    assert (report["longest_row_tokens"], [timing["batch_size"] for timing in report["timings"]]) == (4, [1, 2, None])


def test_a_text_model_and_an_unknown_processor_option_are_refused(encode, encoder, untrained):
    with pytest.raises(BadJob, match="not a kind of model that can classify images"):
        encode(encoder, "classify")
    with pytest.raises(BadJob, match="does not make a vector of an image alone"):
        encode(encoder, "embed")
    with pytest.raises(BadJob, match="processor has no option do_scale"):
        encode(untrained("vit", **SMALL_VISION)[0], "embed", engine_options={"mm_processor_kwargs": {"do_scale": 0}})


def test_an_image_model_that_is_sent_text_names_image_column(encode, untrained):
    with pytest.raises(BadJob, match=r"takes images and no text.*image_column"):
        encode(untrained("vit", **SMALL_VISION)[0], "embed", ["a.png"], image_column=None, input_column="image")
