import pytest

from support.fake_vllm import FakeVllm
from support.processes import wait_for


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    fake = FakeVllm(tmp_path / "fake")
    monkeypatch.setenv("ROWMILL_VLLM", fake.env["ROWMILL_VLLM"])
    yield fake
    wait_for(lambda: not fake.living(), 30, "every vLLM process to end")
