"""The example notebook, cell by cell in a real kernel, on both engines that load a model."""

import shutil
from pathlib import Path

import nbformat
import psutil
import pytest

from support import vllm
from support.fake_vllm import is_alive
from support.kernel import kernel
from support.processes import wait_for

pytestmark = pytest.mark.services

EXAMPLES = Path(__file__).parents[2] / "examples"
NOTEBOOK = nbformat.read(EXAMPLES / "notebook" / "reviews.ipynb", as_version=4)
CELLS = [cell.source for cell in NOTEBOOK.cells if cell.cell_type == "code"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "reviews").mkdir()
    shutil.copy(EXAMPLES / "reviews" / "reviews.csv", tmp_path / "reviews")
    (tmp_path / "notebook").mkdir()
    return tmp_path / "notebook"


def run_cells(notebook, cells, engine):
    shown = [output for cell in cells for output in notebook.run(cell)]
    assert [content["text"] for kind, content in shown if kind == "stream" and content["name"] == "stderr"] == []
    assert notebook.value('result.manifest["model"]["engine"]') == repr(engine)
    assert notebook.value('[result.manifest["rows"][count] for count in ("reused", "inferred")]') == "[5, 7]"
    assert notebook.value("list(typed.index) == list(range(1, 13))") == "True"
    assert notebook.value('set(typed["sentiment"]) <= {"positive", "negative"}') == "True"


def test_it_runs_on_transformers(folder):
    with kernel(folder) as notebook:
        run_cells(notebook, CELLS, "transformers")


def test_it_starts_vllm_once_and_none_is_left_when_the_kernel_is_killed(folder, real_vllm):
    starts, launcher = folder / "starts", folder / "vllm"
    launcher.write_text(
        f'#!/bin/sh\necho started >>"{starts}"\nexec "{vllm.EXECUTABLE}" "$@" --enforce-eager --dtype float32\n'
    )
    launcher.chmod(0o755)
    *before_release, release = CELLS
    assert release == "rowmill.release()"

    with kernel(folder, {"ROWMILL_VLLM": str(launcher)}) as notebook:
        run_cells(notebook, before_release, "vllm")
        assert starts.read_text() == "started\n"
        process = psutil.Process(notebook.pid)
        children = process.children(recursive=True)
        assert any("EngineCore" in "".join(child.cmdline()) for child in children)
        process.kill()
        wait_for(lambda: not any(is_alive(child.pid) for child in children), 30, "vLLM to die with the kernel")
