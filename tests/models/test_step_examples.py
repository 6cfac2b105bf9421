"""The examples with steps, on real models. tests/services/test_vllm.py has the one on vLLM."""

import json
import re
from collections import Counter
from pathlib import Path

import rowmill
from support.rows import read_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, tmp_path, **fields):
    fields |= {"engine": "transformers"} if name != "entities" else {}
    return rowmill.run(EXAMPLES / name / "job.yaml", output=tmp_path / "out.jsonl", progress=False, **fields)


def test_the_evaluations_accuracy_is_that_of_a_majority_vote(tmp_path):
    result = run_example("evaluate", tmp_path, limit=3, sampling={"max_tokens": 16})
    for prompt in ("direct", "worked"):
        right = []
        for row in result.to_list():
            assert len(row[prompt]) == 4
            found = (re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", "")) for text in row[prompt])
            votes = Counter(float(numbers[-1]) for numbers in found if numbers)
            right.append(bool(votes) and votes.most_common(1)[0][0] == float(row["answer"].split()[-1]))
        assert [row[f"{prompt}_right"] for row in result.to_list()] == right
        assert result.manifest["metrics"][f"{prompt}_accuracy"] == sum(right) / 3
    assert [step["loaded_model"] for step in result.manifest["steps"] if step["model"]] == [True, False]


def test_long_texts_are_summed_up_part_by_part_in_input_order(tmp_path):
    select = ["title", "part", "note", "summary"]
    rows = run_example("long-texts", tmp_path, sampling={"max_tokens": 6}, select=select).to_list()
    reports = read_rows(EXAMPLES / "long-texts" / "reports.jsonl")
    assert [(row["title"], row["part"]) for row in rows] == [
        (one["title"], one["text"].split("\n\n")) for one in reports
    ]
    assert all(len(row["note"]) == len(row["part"]) and all(row["note"]) and row["summary"] for row in rows)


def test_a_transformers_pipeline_runs_as_a_function(tmp_path):
    result = run_example("entities", tmp_path)
    found = [(row["id"], row["entity"] and row["entity"]["name"]) for row in result.to_list()]
    assert found[3:6] == [("2", "Marie Curie"), ("2", "University of Paris"), ("3", None)]
    assert json.dumps(result.manifest["metrics"]) == '{"places": 3}'
