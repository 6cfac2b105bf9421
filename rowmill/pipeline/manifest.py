"""What the stages of a run have found so far. The manifest is made from it."""

import json
import platform
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rowmill.pipeline.run import Run

MANIFEST_FORMAT = 1
_PACKAGES = ("rowmill", "prefect", "great-expectations", "pyarrow", "duckdb")
_ENGINE_PACKAGES = {"transformers": ("transformers", "torch"), "vllm": ("vllm",)}


class Record:
    """A JSON file in the run's scratch folder, so that tasks need only the run to reach it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._path = run.scratch / "record.json"

    def begin(self, **sections: Any) -> None:
        run = self._run
        versions = {"python": platform.python_version(), "platform": sys.platform}
        for package in (*_PACKAGES, *_ENGINE_PACKAGES.get(run.model.engine, ())):
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
        self.add(
            format=MANIFEST_FORMAT,
            started_at=now(),
            job=run.job.model_dump(mode="json"),
            limit=run.limit,
            model={"name": run.model.name, "revision": run.model.revision, "engine": run.model.engine},
            store={"path": run.targets.store.url, "tag": run.tag},
            versions=versions,
            **sections,
        )

    def add(self, **sections: Any) -> None:
        """A section that is a mapping is extended; any other is replaced."""
        record = self.read()
        for name, value in sections.items():
            record[name] = record.get(name, {}) | value if isinstance(value, dict) else value
        self._path.write_text(json.dumps(record))

    def read(self) -> dict[str, Any]:
        return json.loads(self._path.read_text()) if self._path.exists() else {}

    def manifest(self, status: str) -> dict[str, Any]:
        """Sections whose names start with an underscore are left out."""
        record = {name: value for name, value in self.read().items() if not name.startswith("_")}
        finished = now()
        seconds = (datetime.fromisoformat(finished) - datetime.fromisoformat(record["started_at"])).total_seconds()
        record["timings"] = record.get("timings", {}) | {"total": seconds}
        return {"status": status, "finished_at": finished} | record


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
