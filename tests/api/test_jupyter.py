"""In a real kernel, without ipywidgets. The example notebook, on real models, is in tests/services."""

import asyncio
from importlib.util import find_spec

import pytest

from support.kernel import kernel
from support.processes import wait_for

SET_UP = """
import rowmill
rows = [{"text": f"review {number}"} for number in range(100)]
def ask(prompt):
    return rowmill.run(input=rows, url=URL, model="m", prompt=prompt, concurrency=4)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    assert find_spec("ipywidgets") is None
    with kernel(tmp_path_factory.mktemp("notebook")) as started:
        started.run(SET_UP)
        yield started


@pytest.fixture
def notebook(shared, server):
    shared.run(f"URL = {server.url!r}")
    return shared


def test_a_cell_shows_a_progress_bar_and_then_its_result_and_nothing_else(notebook):
    *progress, (kind, result) = notebook.run('ask("{{ text }}")')
    assert {kind for kind, _ in progress} == {"display_data", "update_display_data"}
    bars = [content["data"]["text/html"] for _, content in progress]
    assert any(bar.startswith('<progress value="100" max="100"></progress> 100/100 rows') for bar in bars)
    assert (bars[-1], kind) == ("", "execute_result")
    assert "echo review 99</td>" in result["data"]["text/html"]


def test_interrupting_the_kernel_keeps_what_has_arrived(notebook, server):
    server.fault = lambda body: asyncio.sleep(3600) if len(server.bodies) > 60 else None
    cell = notebook.start('ask("Say {{ text }}")')
    wait_for(lambda: len(server.bodies) == 64)
    notebook.manager.interrupt_kernel()
    assert dict(notebook.outputs(cell))["error"]["ename"] == "KeyboardInterrupt"
    server.fault = None
    assert notebook.value('ask("Say {{ text }}").manifest["rows"]["reused"]') == "60"
