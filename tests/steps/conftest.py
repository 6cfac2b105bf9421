import pytest

from support.server import error, prompt_of


@pytest.fixture
def steps(run):
    """Runs these steps over these rows, and returns the output's rows. The manifest is in `steps.manifest`."""

    def run_steps(rows, *written, **fields):
        rows = [{"text": row} if isinstance(row, str) else row for row in rows] if rows is not None else None
        run_steps.manifest = run(rows, **{"prompt": None, "steps": list(written)} | fields)
        run_steps.counts = {step["name"]: step for step in run_steps.manifest["steps"]}
        return run.rows

    return run_steps


@pytest.fixture
def refusing(server):
    """The server refuses each prompt that ends in `bad`."""
    server.fault = lambda body: error(400, "unfit") if prompt_of(body).endswith("bad") else None
    return {"checks": {"max_failed_fraction": 1}}
