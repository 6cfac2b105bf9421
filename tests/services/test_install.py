"""Rowmill as users get it: installed outside the checkout, with no extras."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.processes import BIN
from support.rows import read_rows

pytestmark = pytest.mark.services

ROOT = Path(__file__).parents[2]
IN_EXTRAS = {"torch", "deltalake", "datasets", "adbc-driver-manager", "pypdfium2", "inscriptis", "av"}


def sh(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is tested is what is on disk."""
    folder = tmp_path_factory.mktemp("repository")
    for name in sh("git", "ls-files", "--cached", "--others", "--exclude-standard", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    sh("git", "init", cwd=folder)
    sh("git", "add", ".", cwd=folder)
    sh("git", "-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "commit", "-m", "all", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("env")
    sh(BIN / "uv", "venv", "--python", sys.executable, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    sh(BIN / "uv", "build", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_one_import_package_with_all_of_the_code(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"rowmill"}
    for folder in ("rowmill", "flows", "tasks", "validation"):
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                assert f"rowmill/{file.relative_to(ROOT).as_posix().removeprefix('rowmill/')}" in names


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_a_job_in_a_folder_with_a_flows_of_its_own(source, wheel, repository, env, run, server, monkeypatch):
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")
    package = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    install = [BIN / "uv", "pip", "install", "--python", env, "--constraint", ROOT / "constraints.txt"]
    sh(*install, "--reinstall-package", "rowmill", package)
    for name in ("flows", "tasks", "validation"):
        (run.folder / name).mkdir()
        (run.folder / name / "__init__.py").write_text("raise RuntimeError('this is the user\\'s own')")
    job = ["run", "--input", "in.jsonl", "--input-column", "text"]
    command = [env / "bin" / "rowmill"] if source == "wheel" else [env / "bin" / "python", "-m", "rowmill"]
    sh(*command, *job, "--url", server.url, "--checks.output", "no_empty_answers", cwd=run.folder)
    assert read_rows(run.folder / "in_output.jsonl")[19]["output"] == "echo review 19"

    (run.folder / "model").mkdir()
    lacking = ["--model", "model", "--engine", "transformers"] if source == "wheel" else ["--output", "s3://b/o.csv"]
    more = [] if source == "wheel" else ["--url", server.url]
    refused = subprocess.run([*command, *job, *lacking, *more], cwd=run.folder, capture_output=True, text=True)
    assert (refused.returncode, f".[{'transformers' if source == 'wheel' else 's3'}]" in refused.stderr) == (2, True)
    installed = {line.partition("==")[0] for line in sh(BIN / "uv", "pip", "freeze", "--python", env).splitlines()}
    assert "pyarrow" in installed and not installed & IN_EXTRAS
