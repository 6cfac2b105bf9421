"""The real datasets package, on a stand-in for the Hub."""

import io

import datasets
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rowmill
from rowmill import BadJob, InputRefused, Job
from rowmill.pipeline.run import targets_of
from support.dataset_hub import NAME, dataset_hub

URL = f"hf://datasets/{NAME}"
LABEL = datasets.ClassLabel(names=["bad", "good"])
CARD = b"""---
configs:
- {config_name: en, data_files: [{split: train, path: en/train.parquet}, {split: test, path: en/test.parquet}]}
- {config_name: de, data_files: [{split: train, path: de/train.parquet}]}
---
"""


def parquet(*texts):
    file = io.BytesIO()
    rows = datasets.Dataset.from_dict({"text": texts, "label": [1] * len(texts)}).cast_column("label", LABEL)
    pq.write_table(rows.data.table, file)
    return file.getvalue()


FILES = {
    "README.md": CARD,
    "en/train.parquet": parquet("a", "b"),
    "en/test.parquet": parquet("c"),
    "de/train.parquet": parquet("d"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dataset_hub(tmp_path / "cache") as stand_in:
        yield stand_in


def test_one_split_of_one_config_is_read_at_one_commit(run, server, hub):
    first, options = hub.push(FILES), {"config": "en", "split": "train"}
    result = rowmill.run(run.job(input=URL, input_options=options), progress=False)
    assert (run.answers, result.manifest["input"]["version"], hub.revisions_read) == (
        ["echo a", "echo b"],
        first,
        {first},
    )
    assert result.to_dataset().features["label"] == LABEL

    second = hub.push(FILES | {"en/train.parquet": parquet("a", "new")})
    assert (run(input=URL, input_options=options)["input"]["version"], server.prompts) == (second, ["new"])
    for pinned in (
        {"input": f"{URL}@{first}", "input_options": options},
        {"input": URL, "input_options": options | {"version": first}},
    ):
        assert (run(**pinned)["input"]["version"], run.answers) == (first, ["echo a", "echo b"])


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, InputRefused, r"Config name is missing.*'en', 'de'.*input_options\.config"),
        ({"format": "parquet"}, BadJob, "format: it has no effect, since the input is a dataset on the Hub"),
        ({"config": "en"}, BadJob, "its splits are train, test"),
        ({"config": "de", "version": "v9"}, InputRefused, "Revision Not Found"),
    ],
)
def test_what_is_left_open_or_is_not_there_is_named(run, hub, options, kind, message):
    hub.push(FILES)
    with pytest.raises(kind, match=message):
        run(input=URL, input_options=options)


def test_a_private_dataset_takes_a_token_by_name(run, hub, monkeypatch):
    hub.push(FILES)
    hub.token = "hf_9Zq7Lm2x"
    monkeypatch.setenv("SHOP_TOKEN", hub.token)
    with pytest.raises(InputRefused, match="for a private one, HF_TOKEN"):
        run(input=URL, input_options={"config": "de"})
    run(input=URL, input_options={"config": "de"}, storage_options={"hf": {"token": "env:SHOP_TOKEN"}})
    assert run.answers == ["echo d"]


def test_a_repository_of_loose_images_gives_their_content(run, server, hub):
    file = io.BytesIO()
    Image.new("RGB", (3, 2)).save(file, "PNG")
    hub.push({"train/a.png": file.getvalue()})
    result = rowmill.run(run.job(input=URL, image_column="image", prompt="Describe it."), progress=False)
    assert result.to_dataset()["image"][0].size == (3, 2)
    assert "data:image/png" in str(server.bodies[0])


def test_one_of_its_files_gets_a_local_output_and_store(run, server, hub):
    hub.push(FILES)
    manifest = run(input=f"{URL}/en/test.parquet", output=None)
    assert (manifest["output"]["path"], manifest["store"]["path"]) == (
        str(run.folder / "test_output.jsonl"),
        str(run.store),
    )


def test_a_repository_is_never_the_store(run, hub):
    hub.push(FILES)
    with pytest.raises(BadJob, match="each checkpoint would be a commit"):
        run(store=f"{URL}/store")
    assert targets_of(run.job(output=f"{URL}/out.parquet")).store.path == str(run.store)
    file = run.folder / "jobs" / "job.yaml"
    file.parent.mkdir()
    file.write_text(f"{{input: '{URL}', output: '{URL}/{{date}}/out.parquet', model: m}}")
    assert Job.from_file(file).store == str(file.parent / ".rowmill")
