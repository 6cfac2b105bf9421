"""Folders that `save_to_disk` wrote, and the tables that Rowmill does not read."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rowmill
from rowmill import BadJob, InputRefused
from support.rows import reviews


def dataset(count, word="review"):
    return datasets.Dataset.from_dict({"text": [f"{word} {n}" for n in range(count)]})


@pytest.fixture
def saved(tmp_path):
    """Six rows, in files that hold 15."""
    path = tmp_path / "saved"
    dataset(6).save_to_disk(path, num_shards=2)
    loaded = datasets.load_from_disk(path)
    loaded.map(lambda row: {"text": row["text"].upper()})
    loaded.filter(lambda row: row["text"] < "review 3")
    assert sum(len(pa.ipc.open_stream(file).read_all()) for file in path.glob("*.arrow")) == 15
    return path


@pytest.fixture
def splits(tmp_path):
    datasets.DatasetDict(train=dataset(3, "train"), test=dataset(2, "test")).save_to_disk(tmp_path / "splits")
    return tmp_path / "splits"


@pytest.mark.parametrize("glob", ["", "/*.arrow"])
def test_cache_files_are_no_rows_of_a_dataset(run, saved, glob):
    run(input=f"{saved}{glob}")
    assert run.answers == [f"echo review {n}" for n in range(6)]


def test_a_dataset_that_lacks_a_shard_is_refused(run, saved):
    (saved / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputRefused, match=r"data-00001-of-00002\.arrow is missing from the dataset"):
        run(input=saved)


def test_splits_are_not_mixed(run, splits):
    with pytest.raises(BadJob, match=r"its splits are train, test\. Set input_options\.split"):
        run(input=splits)
    with pytest.raises(BadJob, match=r"there is no split tset, only train, test\. Did you mean test"):
        run(input=splits, input_options={"split": "tset"})
    for fields in ({"input": splits, "input_options": {"split": "test"}}, {"input": splits / "test"}):
        run(**fields)
        assert run.answers == ["echo test 0", "echo test 1"]
    with pytest.raises(BadJob, match="split: it has no effect"):
        run(input=splits / "test", input_options={"split": "train"})


def test_a_glob_may_ask_for_all_splits(run, splits):
    run(input=f"{splits}/*/*.arrow", input_options={"source_column": "file"})
    assert [row["file"].partition("/")[0] for row in run.rows] == ["test"] * 2 + ["train"] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"where": "text <> 'b'", "select": ["output", "label", "picture", "sound"]},
        {"input_schema": {"n": "int"}},
        {"prompt": None, "steps": [{"name": "part", "split": "text", "size": 9}, {"collect": "part"}]},
    ],
    ids=["plain", "where and select", "declared", "steps"],
)
def test_features_survive(run, fields):
    kinds = {
        "label": datasets.ClassLabel(names=["bad", "good"]),
        "picture": datasets.Image(),
        "sound": datasets.Audio(16000),
    }
    sound = {"bytes": b"RIFF", "path": "a.wav"}
    cells = {"text": ["a"], "n": ["1"], "label": [1], "picture": [Image.new("RGB", (3, 2))], "sound": [sound]}
    rows = datasets.Dataset.from_dict(cells)
    for name, kind in kinds.items():
        rows = rows.cast_column(name, kind)
    rows.save_to_disk(run.folder / "saved")
    output = run.folder / "out.parquet"
    result = rowmill.run(run.job(input=run.folder / "saved", output=output, **fields), progress=False)
    for back in (result.to_dataset(), datasets.Dataset(pq.read_table(output))):
        assert {name: back.features[name] for name in kinds} == kinds
        assert (back["picture"][0].size, back.data["sound"][0].as_py()) == ((3, 2), sound)


@pytest.mark.parametrize(
    ("mark", "named"),
    [
        (
            "metadata/00001-5f6b0c1e-3b0a-4a57-9d1c-0a8e6d2f7b11.metadata.json",
            r"an Iceberg table, .*to_arrow_batch_reader",
        ),
        ("metadata/v2.gz.metadata.json", "an Iceberg table"),
        (".hoodie/hoodie.properties", r"a Hudi table, .*read_snapshot"),
        ("_versions/1.manifest", r"a Lance dataset, .*to_reader"),
    ],
)
@pytest.mark.parametrize("part", ["lake/table", "lake", "lake/table/data/day=1/", "lake/**/*.parquet"])
def test_other_tables_are_refused_by_name(run, mark, named, part):
    table = run.folder / "lake" / "table"
    for file in (table / mark, table / "data" / "day=1" / "0.parquet"):
        file.parent.mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(reviews(2)), file)
    with pytest.raises(InputRefused, match=f"table is {named}") as refused:
        run(input=f"{run.folder}/{part}")
    assert "from Python as an Arrow stream" in str(refused.value)


def test_a_folder_named_metadata_makes_no_table(run):
    folder = run.folder / "loose"
    (folder / "metadata").mkdir(parents=True)
    (folder / "metadata" / "2024-report.md.metadata.json").write_text('{"text": "a"}')
    run(input=folder)
    assert run.answers == ["echo a"]
