import gc
import os
import shutil
import tempfile
from contextlib import nullcontext

import pytest

from support.loopback import SETTINGS

for name in [name for name in os.environ if name.startswith(("PREFECT_", "OPENAI_", "ROWMILL_VLLM"))]:
    del os.environ[name]
HOME = tempfile.mkdtemp(prefix="rowmill-tests-")
# Threads that spin while they wait make a model many times slower on a machine that also runs servers.
os.environ.update(SETTINGS, PREFECT_HOME=HOME, OMP_WAIT_POLICY="PASSIVE")
# Importing the libraries makes millions of objects, none of them garbage, and each collection walks them all.
gc.set_threshold(50_000, 20, 20)

import rowmill  # noqa: E402
from rowmill import Job  # noqa: E402
from support import vllm  # noqa: E402
from support.processes import prefect_server  # noqa: E402
from support.rows import read_rows, reviews, write_rows  # noqa: E402
from support.server import FakeServer  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow start go to one worker: one Prefect server serves them all, and a model loads once."""
    for item in items:
        if "prefect_api" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("prefect"))
        elif item.path.parent.name == "models":
            item.add_marker(pytest.mark.xdist_group("models"))


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays until the end.


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def prefect_api():
    """A real Prefect server, for flows in this process and in commands. ROWMILL_TEST_PREFECT names a running one."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    running = os.environ.get("ROWMILL_TEST_PREFECT")
    with nullcontext(running) if running else prefect_server(HOME) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", url)
        with temporary_settings({PREFECT_API_URL: url}):
            yield url
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            EventsWorker.drain_all(timeout=30)
            APILogWorker.drain_all(timeout=30)


@pytest.fixture
def flow(prefect_api):
    from rowmill.flows import infer_dataset

    return infer_dataset


@pytest.fixture
def server():
    fake = FakeServer()
    yield fake
    fake.close()


@pytest.fixture
def real_vllm(monkeypatch):
    assert os.path.exists(vllm.EXECUTABLE), "vLLM is missing: run `make test-services`"
    for name, value in vllm.TEST_ENV.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def posted(monkeypatch):
    """The path of each request that the vllm engine sends for its rows."""
    from rowmill.engines.vllm.engine import VllmEngine

    paths, send = [], VllmEngine._send

    def noting(engine, server, path, body):
        paths.append(path)
        return send(engine, server, path, body)

    monkeypatch.setattr(VllmEngine, "_send", noting)
    return paths


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("rowmill.executors.online.sender.FIRST_BACKOFF", 0.01)
    monkeypatch.setattr("rowmill._util.files.RETRY_PAUSES", (0.01, 0.01, 0.01))


class Bench:
    """A small job in a folder, against the fake server. Calling it runs the job and returns the manifest."""

    def __init__(self, folder, run_job, server):
        self.folder, self.run_job, self.server = folder, run_job, server
        self.input, self.output, self.store = folder / "in.jsonl", folder / "out.jsonl", folder / ".rowmill"
        write_rows(self.input, reviews(20))

    def job(self, **fields):
        usual = {
            "input": self.input,
            "output": self.output,
            "url": self.server.url,
            "model": "m",
            "prompt": "{{ text }}",
        }
        return Job(**usual | fields)

    def __call__(self, rows=None, *, limit=None, fresh=False, retry_invalid=False, **fields):
        """The server then knows only this run's requests."""
        if rows is not None:
            write_rows(self.input, rows)
        self.server.forget()
        return self.run_job(self.job(**fields), limit=limit, fresh=fresh, retry_invalid=retry_invalid)

    @property
    def rows(self):
        return read_rows(self.output)

    @property
    def answers(self):
        return [row["output"] for row in self.rows]


@pytest.fixture
def run(tmp_path, server):
    """Runs the stages directly."""
    return Bench(tmp_path, lambda job, **options: rowmill.run(job, progress=False, **options).manifest, server)


@pytest.fixture
def run_flow(tmp_path, flow, server):
    """The same, as a flow on a real Prefect server."""
    return Bench(tmp_path, flow, server)


@pytest.fixture(autouse=True)
def no_warm_engine():
    yield
    rowmill.release()
