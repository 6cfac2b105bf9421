import json
from pathlib import Path

import pytest

INPUTS = Path(__file__).parent / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_text())


def without_nulls(rows):
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


@pytest.mark.parametrize("columns", [["text"], []], ids=["with-the-jobs-columns", "without"])
@pytest.mark.parametrize("name", EXPECTED)
def test_each_sample_gives_its_stated_result(data, name, columns):
    if "refused_naming" in EXPECTED[name]:
        assert EXPECTED[name]["refused_naming"] in data.refusal(INPUTS / name, columns=columns)
        return
    lines = data.export(data.read(INPUTS / name, columns=columns), "jsonl").read_text().splitlines()
    assert without_nulls(map(json.loads, lines)) == without_nulls(EXPECTED[name]["rows"])
