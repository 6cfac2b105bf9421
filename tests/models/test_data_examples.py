"""The examples that read tables and documents, on real models."""

import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from sentence_transformers import SentenceTransformer

import rowmill
from support.models import SENTENCES

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, folder):
    shutil.copytree(EXAMPLES / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out"))
    if (folder / "make_table.py").exists():
        runpy.run_path(str(folder / "make_table.py"))
    return rowmill.run(folder / "job.yaml", progress=False, keep_warm=True).manifest


def test_markdown_and_pdf_files_are_split_and_embedded_into_parquet(tmp_path):
    run_example("documents", tmp_path)
    rows = pq.read_table(tmp_path / "out" / "parts.parquet").to_pydict()
    assert sorted(set(rows["path"])) == ["bicycle.md", "bread.md", "tomatoes.pdf"] and len(rows["path"]) > 3
    assert rows["part"][-1].endswith("after its fifth truss.")
    assert np.allclose(rows["vector"], SentenceTransformer(SENTENCES, device="cpu").encode(rows["part"]), atol=1e-4)


def test_the_second_night_from_delta_to_delta_asks_for_one_row(tmp_path):
    assert [run_example("delta", tmp_path)["rows"]["inferred"] for _ in range(2)] == [4, 1]
    rows = pa.table(DeltaTable(tmp_path / "out" / "labelled").scan()).to_pylist()
    labels = {row["id"]: row["output"] for row in rows}
    assert labels == {2: "NEGATIVE", 3: "POSITIVE", 4: "NEGATIVE", 5: "POSITIVE"}


def test_a_query_is_labelled_into_a_table(tmp_path):
    run_example("sql", tmp_path)
    with closing(sqlite3.connect(tmp_path / "out" / "shop.db")) as database:
        labels = database.execute("select id, output from labelled").fetchall()
    assert labels == [(1, "POSITIVE"), (2, "NEGATIVE"), (4, "NEGATIVE")]


def test_one_split_of_a_dataset_is_scored(tmp_path):
    manifest = run_example("dataset", tmp_path)
    assert (manifest["rows"]["total"], manifest["metrics"]) == (2, {"accuracy": 1})
