"""A real MLServer, judged row for row by the same scikit-learn models in this process."""

import csv
import json
import subprocess
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from rowmill import BadJob, Job
from rowmill.errors import EngineDown
from support.processes import SERVICES, free_port, responds, service, wait_for
from support.rows import read_rows, write_rows

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("quick_retries")]

BIN = SERVICES / "mlserver" / "bin"
EXAMPLE = Path(__file__).parents[2] / "examples" / "predict"

PIXELS, DIGITS = load_digits(return_X_y=True)
FLATS = pd.DataFrame(
    {"town": ["Åre", "Oslo", "Bergen"] * 4, "rooms": range(12), "area": np.linspace(20.5, 140, 12) ** 1.1}
)
TEXTS = ["a fine film", "a dull film", "fine, très fine", 'so "dull"']
ENCODER = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
RENT = make_pipeline(ENCODER, LinearRegression()).fit(FLATS, np.arange(12.0) ** 2)
MODELS = {
    ("digits", "1"): GaussianNB(var_smoothing=0.1).fit(PIXELS[:100], DIGITS[:100]),
    ("digits", "2"): GaussianNB(var_smoothing=0.1).fit(PIXELS, DIGITS),
    ("rent", None): RENT,
    ("described-rent", None): RENT,
    ("mood", None): make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS, ["pos", "neg"] * 2),
}
DESCRIBED = {
    "inputs": [
        {"name": "town", "datatype": "BYTES", "shape": [-1], "parameters": {"content_type": "str"}},
        {"name": "rooms", "datatype": "INT64", "shape": [-1]},
        {"name": "area", "datatype": "FP64", "shape": [-1]},
    ],
    "outputs": [{"name": "rent", "datatype": "FP64", "shape": [-1]}],
    "parameters": {"content_type": "pd"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert (BIN / "mlserver").exists(), "MLServer is missing: run `make test-services`"
    folder = tmp_path_factory.mktemp("mlserver")
    subprocess.run([BIN / "python", EXAMPLE / "train.py", folder], check=True)
    for (name, version), model in MODELS.items():
        (home := folder / f"{name}-{version}").mkdir()
        joblib.dump(model, home / "model.joblib")
        settings = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel", "parameters": {"version": version}}
        (home / "model-settings.json").write_text(json.dumps(settings | (DESCRIBED if "described" in name else {})))
    return folder


@pytest.fixture(scope="module")
def url(folder):
    ports = {name: free_port() for name in ("http_port", "grpc_port", "metrics_port")}
    settings = json.loads((folder / "settings.json").read_text()) | ports | {"metrics_dir": str(folder / "metrics")}
    (folder / "settings.json").write_text(json.dumps(settings))
    url = f"http://127.0.0.1:{ports['http_port']}"
    with service([BIN / "mlserver", "start", folder], f"{url}/v2/models/churn/ready"):
        for name, version in MODELS:
            ready = f"{url}/v2/models/{name}{f'/versions/{version}' if version else ''}/ready"
            wait_for(lambda ready=ready: responds(ready), what=ready)
        yield url


@pytest.fixture
def predict(flow, url, tmp_path):
    def call(rows, model, **fields):
        source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        flow(Job(**{"input": source, "output": output, "mode": "predict", "url": url, "model": model} | fields))
        return read_rows(output)

    return call


def test_every_row_is_what_scikit_learn_gives_and_the_bad_row_fails_alone(predict):
    rows = [
        {"id": number} | {f"p{at}": pixel for at, pixel in enumerate(row)} for number, row in enumerate(PIXELS.tolist())
    ]
    rows[700]["p9"] = None
    tensors = {"columns": [f"p{at}" for at in range(64)], "outputs": ["predict", "predict_proba"], "version": 2}
    answered = predict(rows, "digits", tensors=tensors)
    assert [row["id"] for row in answered] == list(range(1797))
    bad = answered.pop(700)
    assert (bad["output"], bad["output_error"][:8]) == (None, "HTTP 500")
    model, good = MODELS["digits", "2"], np.delete(PIXELS, 700, axis=0)
    assert [row["output"]["predict"] for row in answered] == model.predict(good).tolist()
    np.testing.assert_allclose([row["output"]["predict_proba"] for row in answered], model.predict_proba(good), 1e-9)


def test_each_version_answers_for_itself(predict, url):
    rows, answers = [{"pixels": row} for row in PIXELS[-200:].tolist()], {}
    for version in "12":
        answered = predict(rows, "digits", url=f"{url}/v2/models/digits/versions/{version}/infer")
        answers[version] = [row["output"]["predict"] for row in answered]
        assert answers[version] == MODELS["digits", version].predict(PIXELS[-200:]).tolist()
    assert answers["1"] != answers["2"]


def test_mixed_columns_arrive_as_a_data_frame(predict):
    rows = [*FLATS.to_dict("records"), {"town": "Atlantis", "rooms": 1, "area": 1.0}]
    *answered, unknown = predict(rows, "rent", tensors={"outputs": ["predict"]}, checks={"max_failed_fraction": 0.1})
    assert [row["output"] for row in answered] == pytest.approx(RENT.predict(FLATS))
    assert unknown["output_error"].startswith("HTTP 500")


def test_metadata_alone_turns_a_csv_file_into_typed_predictions(flow, url, tmp_path):
    FLATS[["area", "town", "rooms"]].to_csv(tmp_path / "in.csv", index_label="id")
    flow(
        Job(input=tmp_path / "in.csv", output=tmp_path / "out.parquet", mode="predict", url=url, model="described-rent")
    )
    column = pq.read_table(tmp_path / "out.parquet")["output"]
    assert column.type == pa.float64()
    assert column.to_pylist() == pytest.approx(RENT.predict(FLATS))


def test_a_text_column_arrives_as_a_list_of_texts(predict):
    answered = predict([{"text": text} for text in TEXTS], "mood")
    assert [row["output"]["predict"] for row in answered] == MODELS["mood", None].predict(TEXTS).tolist()


def test_a_wrong_job_stops_at_once(predict):
    rows = [{"a": number, "b": 2} for number in range(50)]
    with pytest.raises(BadJob, match="absent not found"):
        predict(rows, "absent")
    with pytest.raises(BadJob, match=r"features has the shape \[3\]"):
        predict(rows, "churn")
    with pytest.raises(EngineDown, match="All of the first 8 requests failed"):
        predict(rows, "digits")


def test_the_example(flow, url, folder, tmp_path):
    flow(Job.from_file(EXAMPLE / "job.yaml", url=url, output=tmp_path / "out.csv"))
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows if row["output_error"]] == ["7"]
    rows = [row for row in rows if row["id"] != "7"]
    features = [[float(row[name]) for name in ("months", "monthly_fee", "support_calls")] for row in rows]
    expected = joblib.load(folder / "churn" / "model.joblib").predict(features).tolist()
    assert [json.loads(row["output"])["predict"] for row in rows] == expected
