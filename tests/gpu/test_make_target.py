"""The two parts of `make test-gpu` that follow these tests, so that they cannot rot without a GPU."""

import os
import subprocess
import sys

import pytest
from gpu import real_vllm

from support.models import CHAT, SENTENCES


@pytest.mark.slow
def test_the_benchmark_prints_a_table_for_each_mode(device):
    loads = ["classify-short", "embed-short", "generate"]
    command = [sys.executable, real_vllm.ROOT / "benchmarks" / "gpu.py", "--device", device, "--tiny", "--rounds", "1"]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([*command, "--loads", *loads], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("\n| Rowmill | 1 |") == len(loads)
    for peer in ("`pipeline`", "sentence-transformers", "`generate`"):
        assert f"\n| {peer}" in done.stdout


@pytest.mark.slow
def test_the_real_vllm_tests_are_chosen_by_what_is_here(monkeypatch, capfd):
    monkeypatch.setenv("ROWMILL_TEST_VLLM", sys.executable)
    monkeypatch.setattr(real_vllm, "is_here", lambda need: need in (CHAT, SENTENCES))
    assert real_vllm.main(["--collect-only", "--quiet"]) == 0
    said = capfd.readouterr().out
    chosen = [line.partition("::test_")[2][:11] for line in said.splitlines() if "::" in line]
    assert chosen == ["vllm_and_a_", "a_tool_call"]
    assert "Left out for lack of prefect: test_vllm.py" in said


def test_each_choice_of_real_vllm_tests_names_one_that_exists():
    for file, expression, _ in real_vllm.NEEDS:
        lines = (real_vllm.ROOT / "tests" / "services" / file).read_text().splitlines()
        assert any(line.startswith("def test_") and expression.split()[-1] in line for line in lines)


def test_without_vllm_its_tests_are_left_out(monkeypatch, capsys):
    monkeypatch.setenv("ROWMILL_TEST_VLLM", "/no/such/vllm")
    assert real_vllm.main([]) == 0
    assert "left out" in capsys.readouterr().out
