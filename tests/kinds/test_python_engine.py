"""A function of the user's as the model."""

import datetime as dt
import importlib
import os
import shutil
import subprocess
import sys
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowmill
from rowmill import BadJob, OutputRejected, RowmillError
from support.rows import read_rows, write_rows

ROWS = [{"id": number, "x": number / 2} for number in range(10)]
MODULE = """
import os
import helper

with open(os.environ["DIARY"], "a") as diary:
    diary.write("loaded\\n")

def double(frame):
    return frame["x"] * helper.FACTOR

def label(frame):
    return ["big" if value > 4 else "small" for value in frame["doubled"]]
"""


@pytest.fixture
def call(tmp_path):
    def run(function, rows=ROWS, **fields):
        return rowmill.run(input=rows, model=function, store=tmp_path / "store", progress=False, **fields)

    return run


def outputs(result):
    return [row["output"] for row in result.to_list()]


def inferred(result):
    return result.manifest["rows"]["inferred"]


def test_rows_come_in_batches_once_and_only_new_ones_come_again(call):
    sizes = []

    def function(frame):
        sizes.append(len(frame))
        assert list(frame.columns) == ["X"]
        return frame["X"] + 1

    fields = {"columns": ["X"], "engine_options": {"batch_size": 4}}
    assert outputs(call(function, ROWS + ROWS, **fields)) == [row["x"] + 1 for row in ROWS] * 2
    assert (sum(sizes), max(sizes)) == (10, 4)
    assert inferred(call(function, [*ROWS, {"id": 0, "x": 99.0}], columns=["X"])) == 1


def test_a_failing_batch_is_halved_until_only_its_bad_row_fails(call):
    result = call(lambda frame: [1 // (number - 3) for number in frame["id"]], max_failed_fraction=0.1)
    assert outputs(result) == [None if number == 3 else 1 // (number - 3) for number in range(10)]
    assert "function: raised ZeroDivisionError" in result.to_list()[3]["output_error"]
    assert "test_python_engine.py line" in result.to_list()[3]["output_error"]


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda frame: frame["nothing"], "raised KeyError"),
        (lambda frame: [1, *frame["id"]], "returned 2 values for a frame of 1"),
        (lambda frame: "a" * len(frame), "one value of type str"),
        (lambda frame: None, "one value of type NoneType"),
        (lambda frame: (frame["id"].tolist(),), "one value of type tuple"),
        (lambda frame: frame.set_index("id")["x"].sort_index(), "Series with another index"),
        (lambda frame: frame[["x", "x"]], "two columns of one name"),
        (lambda frame: [object()] * len(frame), "cannot be stored"),
        (lambda frame, more: frame, "does not take its arguments"),
        (lambda frame: sys.exit(3), "raised SystemExit"),
    ],
)
def test_a_function_that_cannot_work_stops_the_run(call, function, said):
    with pytest.raises(RowmillError, match=said):
        call(function)


@pytest.mark.parametrize(
    ("function", "first", "kind"),
    [
        (lambda frame: frame["id"].sort_values(ascending=False), 0, pa.int64()),
        (lambda frame: frame["id"].to_numpy() < 1, True, pa.bool_()),
        (lambda frame: frame[["x", "x"]].to_numpy(np.float32), [0, 0], pa.list_(pa.float64())),
        (lambda frame: frame[["id"]], {"id": 0}, pa.struct({"id": pa.int64()})),
        (lambda frame: {"n": frame["id"].to_numpy()}, {"n": 0}, pa.struct({"n": pa.int64()})),
        (lambda frame: frame["x"].where(frame["x"] > 0), None, pa.float64()),
        (lambda frame: (number or "none" for number in frame["id"]), "none", pa.json_()),
    ],
)
def test_the_column_has_the_type_of_the_values(call, function, first, kind):
    result = call(function)
    assert (outputs(result)[0], result.to_arrow()["output"].type) == (first, kind)


def test_output_schema_types_the_values_before_they_are_there_and_checks_them(call):
    function, schema = lambda frame: frame["id"], {"type": "number", "maximum": 8}
    result = call(function, output_schema=schema, max_failed_fraction=0.1)
    assert (result.to_arrow()["output"].type, result.manifest["rows"]["failed"]) == (pa.float64(), 1)
    with pytest.raises(BadJob, match=r"metrics\.m"):
        call(function, output_schema=schema, metrics={"m": "max(upper(output))"})


def test_a_check_may_name_a_field_of_values_whose_type_is_not_known_yet(call):
    check = {"type": "expect_column_mean_to_be_between", "kwargs": {"column": "output.x", "min_value": 3}}
    with pytest.raises(OutputRejected, match=r"2\.25"):
        call(lambda frame: frame, checks={"output": check})


def test_the_frame_has_the_rows_own_values(call):
    moment = pd.Timestamp("2027-01-31 12:00:00.000000001", tz="Europe/Berlin")
    row = {"n": 2**62 + 1, "at": moment, "day": dt.date(2027, 1, 31), "blob": b"\xff", "price": Decimal("1.10")}
    row |= {"wait": dt.timedelta(hours=-1.5), "items": [{"at": dt.time(9)}], "inf": float("inf"), "flag": True}
    table = pa.concat_tables([pa.Table.from_pandas(pd.DataFrame([row]))] * 2).append_column("m", pa.array([7, None]))
    frames = []
    call(lambda frame: frames.append(frame) or [0] * len(frame), table)
    frame = pd.concat(frames)
    assert frame[list(row)].to_dict("records") == [row, row]
    assert (str(frame["at"].dt.tz), frame["n"].dtype, sorted(map(str, frame["m"]))[0]) in [
        ("Europe/Berlin", np.int64, spelling) for spelling in ("7", "<NA>")
    ]


def test_a_function_is_asked_again_when_what_it_uses_has_changed(call):
    from sklearn.linear_model import LinearRegression

    def plus(amount):
        return lambda frame: frame["x"] + amount

    assert [inferred(call(plus(amount))) for amount in (1, 2, 1)] == [10, 10, 0]
    assert [inferred(call(partial(lambda frame, by: frame["x"] * by, by=by))) for by in (1, 2, 1)] == [10, 10, 0]
    assert [inferred(call(plus(1), revision=revision)) for revision in ("a", "b", "a")] == [10, 10, 0]
    model, frame = LinearRegression(), pd.DataFrame(ROWS)
    for function in (model.predict, lambda frame: model.predict(frame)):
        for slope in (1, 3):
            model.fit(frame, frame["id"] * slope)
            assert outputs(call(function))[1] == pytest.approx(slope)
        assert inferred(call(function)) == 0


def test_attributes_and_modules_that_a_function_imports_are_in_its_key(call, tmp_path, monkeypatch):
    class Model:
        _weight = 1

        def __call__(self, frame):
            import my_weights

            return [self._weight * weigh.by * my_weights.BY] * len(frame)

    def weigh(): ...

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_weights.py").write_text("BY = 1")
    weigh.by = 1
    seen = [outputs(call(Model()))[0]]
    for holder, name in ((Model, "_weight"), (weigh, "by"), (sys.modules["my_weights"], "BY")):
        setattr(holder, name, 2)
        seen.append(outputs(call(Model()))[0])
    del sys.modules["my_weights"]
    assert seen == [1, 2, 4, 8]


@pytest.mark.parametrize("line", ["from pk.util import BY", "from .util import BY"])
@pytest.mark.parametrize("found_by", ["file", "path"])
def test_the_code_that_runs_is_the_code_in_the_key_whatever_the_caller_has_imported(
    call, tmp_path, monkeypatch, line, found_by
):
    (package := tmp_path / "pk").mkdir()
    if "from ." in line:
        (package / "__init__.py").touch()
    (package / "util.py").write_text("BY = 1")
    (package / "m.py").write_text(f"{line}\ndef f(frame):\n    return frame['id'] * BY")
    monkeypatch.syspath_prepend(tmp_path)
    imported = importlib.import_module("pk.m")
    try:
        for by in (2, 3):
            (package / "util.py").write_text(f"BY = {by}")
            assert outputs(call("pk.m:f" if found_by == "path" else f"{package}/m.py:f", engine="python"))[1] == by
        assert (sys.modules["pk.m"], imported.BY) == (imported, 1)
    finally:
        for name in ("pk", "pk.m", "pk.util"):
            del sys.modules[name]


def test_a_function_has_the_same_key_in_another_process(tmp_path):
    script = """
import rowmill
LABELS, seen = {"even", "odd", "other"}, []
class Model:
    def __call__(self, frame):
        seen.append(len(frame))
        return [sorted(LABELS)[number % 2] for number in frame["id"]]
print(rowmill.run(input=[{"id": 1}], model=Model(), progress=False).manifest["rows"]["inferred"])
"""
    runs = [
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert runs == [b"1\n", b"0\n"]


def test_a_module_loads_once_for_its_steps_and_not_at_all_when_they_are_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("DIARY", str(diary := tmp_path / "diary"))
    write_rows(tmp_path / "in.jsonl", ROWS)
    (tmp_path / "job.yaml").write_text(
        "input: in.jsonl\nengine: python\nengine_options: {files: [weights.bin]}\nsteps:\n"
        "- {name: doubled, model: 'mine:double', input_column: x}\n"
        "- {name: size, model: 'mine.py:label', input_column: doubled}\n"
        "- filter: size = 'big' and doubled < 100\n"
    )

    def loads(**files):
        for name, text in files.items():
            (tmp_path / ".".join(name.split("_"))).write_text(text)
        diary.write_text("")
        rowmill.check(tmp_path / "job.yaml")
        rowmill.run(tmp_path / "job.yaml", progress=False)
        return diary.read_text().count("loaded"), len(read_rows(tmp_path / "in_output.jsonl"))

    assert loads(mine_py=MODULE, helper_py="FACTOR = 2", weights_bin="1") == (1, 5)
    assert loads(mine_py=f"# A comment.\n{MODULE}") == (0, 5)
    assert loads(helper_py="FACTOR = 4 ") == (1, 7)
    assert loads(weights_bin="2") == (1, 7)
    assert loads(mine_py=MODULE.replace("> 4", "> 0")) == (1, 9)
    assert not {"helper", "mine"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("source", "fields", "said"),
    [
        (MODULE, {"model": "mine:doubel"}, "mine.py has no function doubel. Did you mean double"),
        (MODULE, {"model": "mine"}, "Write module:function"),
        (MODULE, {"model": "other:double"}, "there is no Python module other"),
        (MODULE, {"engine_options": {"batchsize": 1}}, "Did you mean batch_size"),
        (MODULE, {"engine_options": {"files": "no.bin"}}, "there is no no.bin"),
        (MODULE, {"tensors": {"datatype": "FP32"}}, "takes only tensors.columns"),
        (MODULE, {"mode": "generate"}, "python has no mode generate"),
        ("def double(:", {}, "mine.py line 1"),
        ("double = 1 / 0", {}, "raised ZeroDivisionError.*mine.py line 1"),
        ("double = 2", {}, "cannot be called"),
    ],
)
def test_a_mistake_in_the_model_is_named(call, tmp_path, monkeypatch, source, fields, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    fields = {"model": "mine:double", "engine": "python"} | fields
    with pytest.raises(BadJob, match=said):
        call(fields.pop("model"), **fields)


def test_the_scikit_learn_example_gives_what_the_model_does(tmp_path):
    import runpy

    import joblib

    folder = shutil.copytree(Path(__file__).parents[2] / "examples" / "scikit-learn", tmp_path / "example")
    runpy.run_path(folder / "train.py")
    rowmill.run(folder / "job.yaml", progress=False)
    rows = pq.read_table(folder / "out" / "churn.parquet").to_pylist()
    assert "NaN" in rows.pop(6)["churn_error"]
    customers = pd.read_csv(folder / "customers.csv").dropna()[["months", "monthly_fee", "support_calls"]]
    model = joblib.load(folder / "out" / "model.joblib")
    assert [row["churn"]["label"] for row in rows] == list(model.predict(customers))
    assert [row["churn"]["risk"] for row in rows] == pytest.approx(model.predict_proba(customers)[:, 0])
