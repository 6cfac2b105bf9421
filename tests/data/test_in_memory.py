"""Rows in memory, read into a table and given back."""

import datetime as dt
import io
import json
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rowmill import data
from rowmill.errors import BadJob, InputRefused, RowmillError
from rowmill.job.formats import InputOptions, OutputOptions
from rowmill.job.python_objects import PythonObject
from rowmill.job.settings import InputSettings

ROWS = [
    {"text": "good", "day": dt.date(2024, 2, 29), "tags": ["a", "b"], "score": 1.5, "meta": {"id": 1}},
    {"text": None, "day": None, "tags": [], "score": None, "meta": {"id": 2}},
    {"text": "bad", "day": dt.date(2024, 3, 1), "tags": ["c"], "score": 2.0, "meta": {"id": 3}},
]
KINDS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "table": pa.Table.from_pylist,
    "batch": pa.RecordBatch.from_pylist,
    "stream": lambda rows: pa.Table.from_pylist(rows).to_reader(1),
    "dataset": datasets.Dataset.from_list,
    "iterable-dataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "mapped-dataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset().map(dict),
    "list": list,
    "generator": iter,
}
ANSWERS = pa.table(
    {
        "output": pa.StructArray.from_arrays([pa.array(['{"a":[1]}', None, "2"], data.JSON)], ["extra"]),
        "json": pa.array(['{"a":1}', None, '"x"'], data.JSON),
        "vector": pa.array([[0.5], None, [1.0]], pa.list_(pa.float32())),
        "tokens": [7, None, 9],
    }
)


class Thing:
    pass


class Mill:
    def __init__(self, folder):
        self.folder = folder

    def table(self, value, *, limit=None, columns=(), **settings):
        in_memory = None if isinstance(value, Path) else PythonObject(value)
        settings = InputSettings(in_memory.label if in_memory else str(value), in_memory, **settings)
        return data.ingest(settings, self.folder, limit=limit, columns=columns)

    def rows(self, value, **settings):
        """What a prompt sees."""
        return [row for partition in self.table(value, **settings).partitions() for row in partition.records()]

    def column(self, value, name, **settings):
        return [row.get(name) for row in self.rows(value, **settings)]

    def answered(self, value, **settings):
        """The arguments of `to_pandas` and the like, for up to three rows."""
        original = data.remember(None if isinstance(value, Path) else value)
        table = self.table(value, **settings)
        path = Path(table.folder, "answers.arrow")
        with pa.ipc.new_file(path, ANSWERS.schema) as file:
            for partition in table.partitions([]):
                file.write_table(ANSWERS.slice(partition.start, len(partition)))
        return table.extended(path), original

    def scratch_bytes(self, value):
        return sum(file.stat().st_size for file in Path(self.table(value).folder).iterdir())


@pytest.fixture
def mill(tmp_path):
    return Mill(tmp_path / "scratch")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_values(mill, kind):
    assert repr(mill.rows(KINDS[kind](ROWS))) == repr(ROWS)
    assert mill.rows(KINDS[kind](ROWS), limit=2) == ROWS[:2]


@pytest.mark.parametrize("kind", [*KINDS, "file"])
def test_every_kind_comes_back_as_every_kind_and_outlives_the_scratch(mill, tmp_path, kind):
    pq.write_table(pa.Table.from_pylist(ROWS), path := tmp_path / "rows.parquet")
    answered = mill.answered(path if kind == "file" else KINDS[kind](ROWS))
    converters = (data.to_list, data.to_pandas, data.to_arrow, data.to_polars, data.to_dataset)
    records, frame, arrow, polars, dataset = (convert(*answered) for convert in converters)
    shutil.rmtree(mill.folder)

    last = ROWS[2] | {"output": {"extra": 2}, "json": "x", "vector": [1.0], "tokens": 9}
    assert records[2] == frame.iloc[2].to_dict() == last
    with_json_text = last | {"output": {"extra": "2"}, "json": '"x"'}
    assert arrow.to_pylist()[2] == polars.row(2, named=True) == dataset[2] == with_json_text
    assert frame["tokens"].tolist() == [7, pd.NA, 9]
    assert list(frame) == arrow.column_names == polars.columns == dataset.column_names == list(last)


def test_a_table_from_memory_has_no_files_and_a_digest_of_its_rows(mill):
    table = mill.table(pd.DataFrame(ROWS))
    assert (table.files, table.rows, table.place(2)) == (0, 3, "<pandas DataFrame> row 2")
    assert mill.table(pd.DataFrame(ROWS)).digest == table.digest != mill.table(pd.DataFrame(ROWS[::-1])).digest


def test_a_frame_shows_a_prompt_what_its_parquet_file_does(mill, tmp_path):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None], "Int64"),
            "small": np.array([0.1, np.nan], "float32"),
            "when": pd.to_datetime(["2024-01-01 10:00:00.000000001", None]).tz_localize("Europe/Paris"),
            "wait": pd.to_timedelta(["1 day", None]),
            "kind": pd.Categorical(["b", None], ["b", "a"]),
            "text": pd.Series(["a", np.nan], dtype=object),
            "price": [Decimal("1.50"), None],
            "blob": [b"\xff", pd.NA],
            "vector": [np.array([0.1, 2], "float32"), None],
            "words": [np.array(["a", "b"]), None],
        }
    )
    frame.to_parquet(path := tmp_path / "frame.parquet")
    assert repr(mill.rows(frame)) == repr(mill.rows(path))
    assert set(mill.rows(frame)[1].values()) == {None}


@pytest.mark.parametrize("extra", [{}, {"day": dt.date(2024, 1, 1)}], ids=["json", "beside-a-date"])
def test_a_cell_is_not_changed_by_the_others_in_its_column(mill, extra):
    rows = [
        {"number": 1, "mixed": "a", "meta": {"b": 1, "a": 2}, "flag": True, **extra},
        {"number": 2.5, "mixed": [3], "meta": {"a": 1}, "flag": 0, **extra},
    ]
    assert repr(mill.rows(rows)) == repr(mill.rows(pd.DataFrame(rows, dtype=object))) == repr(rows)


@pytest.mark.parametrize(
    ("value", "seen"),
    [
        ("half \ud83d", "half \ud83d"),
        (2**70, 2**70),
        (float("inf"), float("inf")),
        (float("nan"), None),
        (pd.NaT, None),
        (np.int32(3), 3),
        (np.str_("a"), "a"),
        (np.datetime64("2024-01-01T10:00:00", "ns"), dt.datetime(2024, 1, 1, 10)),
        (pd.Timestamp("2024-01-01 10:00"), dt.datetime(2024, 1, 1, 10)),
        (np.eye(2), [[1.0, 0.0], [0.0, 1.0]]),
        (("a", "b"), ["a", "b"]),
        ({"b", "a"}, ["a", "b"]),
        ({1: {}}, {"1": {}}),
        (Path("a/b.png"), "a/b.png"),
        (Decimal("1.10"), Decimal("1.10")),
    ],
    ids=lambda value: type(value).__name__,  # A set prints in another order in each test process.
)
def test_python_values_are_read_as_plain_ones(mill, value, seen):
    assert repr(mill.column([{"cell": value}], "cell", columns=["cell"])) == repr([seen])


def test_decimals_stay_decimals_when_later_rows_have_more_digits(mill):
    table = mill.table([{"price": Decimal("1.5")}] * 3000 + [{"price": Decimal("100.25")}])
    assert data.to_arrow(table, data.remember(None))["price"].to_pylist()[-2:] == [Decimal("1.5"), Decimal("100.25")]


def test_periods_and_intervals_are_read_as_their_text(mill):
    frame = pd.DataFrame({"month": pd.period_range("2020-01", periods=1, freq="M"), "bin": pd.cut([1], [0, 5]), 7: 1j})
    assert mill.rows(frame) == [{"month": "2020-01", "bin": "(0, 5]", "7": "1j"}]


def test_an_arbitrary_object_is_refused_only_where_the_job_uses_it(mill):
    loop = []
    loop.append(loop)
    frame = pd.DataFrame({"text": ["a", "b"], "thing": ["fine", Thing()], "loop": [None, loop]})
    assert mill.rows(frame, columns=["text"])[1] == {"text": "b", "thing": "<Thing>", "loop": "<list>"}
    with pytest.raises(InputRefused, match="<pandas DataFrame> row 1: thing holds an object of type Thing"):
        mill.table(frame, columns=["Thing"])


def test_images_are_read_as_bytes(mill):
    red = Image.new("RGB", (2, 2), "red")
    [content] = mill.column(pd.DataFrame({"image": [red]}), "image")
    assert Image.open(io.BytesIO(content)).getpixel((1, 1)) == (255, 0, 0)
    mixed = mill.column([{"image": red}, {"image": "cat.png"}], "image")
    assert mixed == [{"bytes": content, "path": None}, {"bytes": None, "path": "cat.png"}]


def test_a_dataset_is_read_in_its_own_order_and_keeps_its_features(mill):
    features = datasets.Features(
        label=datasets.ClassLabel(names=["no", "yes"]),
        image=datasets.Image(),
        ids=datasets.Sequence(datasets.Value("int8")),
        grid=datasets.Array2D((1, 2), "int32"),
        stars=datasets.Value("string"),
    )
    rows = [
        {"label": n % 2, "image": Image.new("L", (1, 1), n), "ids": [n], "grid": [[n, n]], "stars": str(n)}
        for n in range(5)
    ]
    dataset = datasets.Dataset.from_list(rows, features).select([4, 1, 2]).with_format("numpy", columns=["label"])
    first = mill.rows(dataset)[0]
    assert (first["ids"], first["grid"], first["image"]["bytes"][:4]) == ([4], [[4, 4]], b"\x89PNG")

    result = data.to_dataset(*mill.answered(dataset, schema={"stars": "int"}))
    assert {name: result.features[name] for name in features} == {**features, "stars": datasets.Value("int64")}
    assert [(row["image"].getpixel((0, 0)), row["tokens"]) for row in result] == [(4, 7), (1, None), (2, 9)]
    assert dataset.format["type"] == "numpy"
    assert data.to_pandas(*mill.answered(dataset))["grid"][0] == [[4, 4]]


def test_a_stream_is_read_no_further_than_the_limit(mill):
    batches = iter([pa.record_batch({"n": [n, n]}) for n in range(5)])
    stream = pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches)
    assert mill.column(stream, "n", limit=3) == [0, 0, 1]
    assert len(list(batches)) == 3
    rows = ({"n": n} for n in range(5))
    assert (mill.column(rows, "n", limit=2), next(rows)) == ([0, 1], {"n": 2})


@pytest.mark.parametrize("kind", ["pandas", "enum", "dictionary", "views", "categorical"])
def test_scratch_does_not_repeat_what_slices_share(mill, kind):
    texts = [f"a text that is not short {n:015}" for n in range(50_000)]
    value = {
        "pandas": lambda: pd.DataFrame({"text": pd.Categorical(texts)}),
        "enum": lambda: pl.DataFrame({"text": pl.Series(texts, dtype=pl.Enum(texts))}),
        "dictionary": lambda: pa.table({"text": pa.array(texts).dictionary_encode()}),
        "views": lambda: pa.table({"text": pa.array(texts, pa.string_view())}),
        "categorical": lambda: pl.DataFrame({"text": pl.Series(texts, dtype=pl.Categorical)}),
    }[kind]()
    assert mill.scratch_bytes(value) < 100 * len(texts)
    assert mill.column(value, "text") == texts


def test_a_frame_comes_back_with_its_index_labels_dtypes_and_objects(mill):
    index = pd.MultiIndex.from_tuples([("a", 1), ("a", 1), ("b", 0), ("c", 0)], names=["letter", None])
    frame = pd.DataFrame(
        {
            0: pd.Categorical(list("abab"), ["z", "b", "a"], ordered=True),
            "thing": [Thing(), np.nan, (1,), "a"],
            "month": pd.period_range("2020-01", periods=4, freq="M"),
            "sparse": pd.arrays.SparseArray([0, 0, 1, 0]),
        },
        index=index,
    )
    before = frame.copy()
    answered = mill.answered(frame, limit=3)
    pd.testing.assert_frame_equal(frame, before)
    frame.iloc[0, 1] = "changed"
    frame.index = range(4)

    result = data.to_pandas(*answered)
    pd.testing.assert_frame_equal(result.iloc[:, :4], before.iloc[:3])
    assert result["json"].tolist() == [{"a": 1}, None, "x"]
    assert data.to_list(*answered)[0]["thing"] is before.iloc[0, 1]
    result.iloc[0, 1] = "changed"
    assert data.to_pandas(*answered).iloc[0, 1] is before.iloc[0, 1]


def test_token_counts_are_nullable_even_when_no_row_failed(mill):
    assert data.to_pandas(*mill.answered(ROWS[:1]))["tokens"].dtype == "Int64"


@pytest.mark.parametrize("lazy", [False, True])
def test_a_polars_frame_keeps_its_dtypes(mill, lazy):
    frame = pl.DataFrame(
        [
            pl.Series("size", ["s", "l"], pl.Enum(["s", "m", "l"])),
            pl.Series("tags", [["a"], []], pl.List(pl.Categorical)),
            pl.Series("huge", [2**100, None], pl.Int128),
            pl.Series("pair", [[1, 2], [3, 4]], pl.Array(pl.UInt8, 2)),
            pl.Series("meta", [{"a": "x"}, None]),
            pl.Series("at", [dt.time(1), None]),
        ]
    )
    assert mill.rows(frame)[0]["tags"] == ["a"]
    result = data.to_polars(*mill.answered(frame.lazy() if lazy else frame)).select(frame.columns)
    assert (result.schema, result.rows()) == (frame.schema, frame.rows())


def test_a_polars_object_column_comes_back(mill):
    things = [Thing(), Thing()]
    answered = mill.answered(pl.DataFrame({"thing": pl.Series(things, dtype=pl.Object)}))
    assert data.to_polars(*answered)["thing"].to_list() == data.to_pandas(*answered)["thing"].tolist() == things


def test_an_arrow_table_keeps_its_schema_and_a_type_that_others_lack_is_json(mill):
    counts = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"text": pa.array(["a"], pa.string_view()), "counts": counts}, metadata={"source": "me"})
    answered = mill.answered(table)
    assert data.to_arrow(*answered).select([0, 1]).equals(table, check_metadata=True)
    assert data.to_dataset(*answered)[0]["counts"] == '{"a":1}'


def test_dicts_come_back_with_their_own_keys_and_values(mill):
    rows = [{"a": (1, 2), 5: Thing()}, {"b": Decimal("1.5"), "a": b"\x00"}]
    expected = [dict(row) for row in rows]
    answered = mill.answered(rows)
    assert rows == expected
    rows[0].clear()
    rows.reverse()
    assert [dict(list(row.items())[:2]) for row in data.to_list(*answered)] == expected


@pytest.mark.parametrize("kind", ["pandas", "polars", "lazy", "table", "dataset", "list"])
def test_input_schema_converts_a_column_in_place(mill, kind):
    value = KINDS[kind]([{"price": "1,5", "text": "a"}])
    answered = mill.answered(value, schema={"price": "float"}, options=InputOptions(decimal_mark=","))
    frames = [data.to_pandas(*answered), data.to_polars(*answered).to_pandas(), data.to_arrow(*answered).to_pandas()]
    assert [frame.iloc[0, 0] for frame in frames] == [1.5] * 3
    assert data.to_list(*answered)[0]["price"] == data.to_dataset(*answered)[0]["price"] == 1.5


def test_bad_rows_can_be_marked_instead_of_refused(mill):
    [partition] = mill.table([{"n": "1"}, None, {"n": "x"}], schema={"n": "int"}, mark_invalid=True).partitions()
    assert {index: failure.detail for index, failure in partition.failures.items()} == {
        1: "<list> row 1: it is of type NoneType",
        2: "<list> row 2: n is declared int, but x is not a number",
    }


@pytest.mark.parametrize("kind", ["pandas", "polars", "lazy", "table", "dataset", "list"])
def test_a_formatters_records_replace_the_columns(mill, kind):
    table, original = mill.answered(KINDS[kind](ROWS), limit=2)
    records = [{"text": 1}, {"text": 2}]
    formatted = data.from_records(records, mill.folder, parent=table), original
    assert data.to_list(*formatted) == data.to_arrow(*formatted).to_pylist() == records
    assert data.to_polars(*formatted).to_dicts() == data.to_dataset(*formatted).to_list() == records
    assert data.to_pandas(*formatted).to_dict("records") == records


def test_a_formatters_records_keep_the_index(mill):
    table, original = mill.answered(pd.DataFrame(ROWS, index=["x", "x", "y"]))
    result = data.to_pandas(data.from_records([{"n": n} for n in range(3)], mill.folder, parent=table), original)
    assert list(result["n"].items()) == [("x", 0), ("x", 1), ("y", 2)]


def test_rows_from_memory_can_be_exported(mill, tmp_path):
    table = mill.table(pd.DataFrame({"mixed": [1, "a"], "kind": pd.Categorical(["x", "y"])}))
    [path] = data.export(table, tmp_path, "jsonl", OutputOptions(), parts=False).files
    assert json.loads(Path(path).read_text().splitlines()[1]) == {"mixed": "a", "kind": "y"}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.Series(["a"]), "Series is one column.*to_frame"),
        (pl.Series(["a"]), "Series is one column"),
        (pa.chunked_array([["a"]]), "pyarrow.table"),
        (datasets.DatasetDict(train=None, test=None), r'splits train, test.*dataset\["train"\]'),
        ({"text": ["a"]}, "dict of columns"),
        (["a", "b"], "items of type str, not dicts"),
        (np.zeros(2), "no named columns"),
        (io.StringIO("a"), "Pass its path"),
        (7, "type int. Pass a path, a pandas"),
    ],
)
def test_a_wrong_kind_of_argument_is_told_what_to_pass(value, message):
    with pytest.raises(BadJob, match=f"^input: .*{message}"):
        data.check_in_memory_kind(value)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "<list>: there are no rows"),
        (pd.DataFrame({"text": []}), "there are no rows"),
        (pa.table({"text": pa.array([], pa.string())}), "there are no rows"),
        (pd.DataFrame(index=[1]), "there are no columns"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "2 columns are named 1"),
        (pa.table([[1], [2]], names=["a", "a"]), "2 columns are named a"),
        (pd.DataFrame({("a", "b"): [1]}), "MultiIndex. Flatten"),
        (pd.DataFrame({"text": ["a"], "n": [1]}).set_index("text"), r"text is in its index.*reset_index\(\)"),
        (pl.LazyFrame({"a": [1]}).select("b"), 'its query failed: .*"b"'),
        ([{"text": "a"}, "b"], "<list> row 1: it is of type str. Give a dict"),
    ],
)
def test_bad_data_is_refused(mill, value, message):
    with pytest.raises(InputRefused, match=message):
        mill.table(value, columns=["text"])


def test_an_option_for_files_is_refused(mill):
    with pytest.raises(BadJob, match="header_line: it has no effect, since the input is <list>"):
        mill.table(ROWS, options=InputOptions(header_line=0))


def test_a_missing_library_is_named(mill, monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(RowmillError, match="pip install polars"):
        data.to_polars(*mill.answered(ROWS))


def test_a_trip_through_pandas_imports_no_other_large_library(tmp_path):
    script = """
import pathlib, sys, pandas
from rowmill import data
from rowmill.job.settings import InputSettings, PythonObject
frame = pandas.DataFrame({"text": ["a"] * 1000, "tags": [["b"]] * 1000})
table = data.ingest(InputSettings("<frame>", PythonObject(frame)), pathlib.Path(sys.argv[1]))
assert data.to_pandas(table, data.remember(frame)).equals(frame)
print(sys.modules.keys() & {"polars", "datasets", "PIL", "torch", "prefect"})
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "set()\n"
