"""What holds for the cases in `cases.py`."""

import functools

import numpy as np
import pytest
import torch
from gpu import seeded
from gpu.cases import CASES

# Of the distance between two answers, as a share of their size.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15}


@pytest.fixture(scope="module")
def expected(saved):
    @functools.cache
    def answers(name, device):
        case = CASES[name]
        answer = case.reference(saved(case.model), device)
        with torch.no_grad():
            return [answer(row) for row in case.rows]

    return answers


def answers_of(result, case):
    return [row[case.column] for row in result.to_list()]


def distance(answers, expected):
    """Of the row that is furthest off."""
    answers, expected = (np.reshape(each, (len(expected), -1)) for each in (answers, expected))
    return np.linalg.norm(answers - expected, axis=1).max() / np.linalg.norm(expected, axis=1).mean()


@pytest.mark.parametrize("name", CASES)
def test_a_batch_gets_what_the_library_gives_each_row_alone_on_the_device_and_on_the_cpu(
    name, ask, saved, device, expected, computed_in
):
    case = CASES[name]
    answers = answers_of(ask(saved(case.model), case.rows, **case.fields), case)
    assert computed_in == {(device, torch.float32)}
    assert len(set(map(str, answers))) > len(answers) / 2, "the model hardly tells the rows apart"
    for where in (device, "cpu"):
        if case.is_text:
            assert answers == expected(name, where)
        else:
            assert distance(answers, expected(name, where)) < TOLERANCES["float32"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_half_precision_stays_close_to_float32(name, dtype, ask, saved, device, expected, computed_in):
    case = CASES[name]
    answers = answers_of(ask(saved(case.model), case.rows, {"dtype": dtype}, **case.fields), case)
    assert (device, getattr(torch, dtype)) in computed_in
    if case.is_text:
        # Rounding can turn a near tie, and all after it then differs.
        same_start = [ours[:2] == theirs[:2] for ours, theirs in zip(answers, expected(name, "cpu"), strict=True)]
        assert np.mean(same_start) >= 2 / 3
    else:
        assert distance(answers, expected(name, "cpu")) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", [name for name in CASES if "-" not in name])
def test_a_run_asks_only_what_is_missing_and_a_rerun_asks_nothing_on_any_device(
    name, ask, saved, tmp_path, computed_in
):
    case = CASES[name]
    run = functools.partial(ask, saved(case.model), case.rows, store=str(tmp_path / "store"), **case.fields)
    run(limit=2, keep_warm=True)
    resumed = run()
    assert resumed.manifest["requests"]["asked"] == len(case.rows) - 2
    computed_in.clear()
    assert run({"device": "cpu"}).to_list() == resumed.to_list()
    assert not computed_in


def test_a_token_that_the_model_lacks_fails_only_its_row(ask, saved):
    model = saved(seeded.classifier, vocab_size=len(seeded.tokenizer()) - 1)
    rows = ask(model, [{"text": f"a{seeded.IMAGE}"}, {"text": "b"}], mode="classify", max_failed_fraction=1).to_list()
    assert [row["output_error"] for row in rows] == [
        "bad prompt: the tokenizer has the token <image>, and the model does not.",
        None,
    ]
