import re
import subprocess
import sys
from pathlib import Path

import pytest

from rowmill import Job
from rowmill.data.file_kinds import ROW_FOR_EACH_FILE
from rowmill.data.readers import FORMATS
from rowmill.data.writers import WRITERS
from rowmill.engines import ENGINES
from rowmill.job.formats import InputOptions, OutputOptions
from rowmill.modes import MODES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_job_reference_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts" / "job-reference", "--print"], text=True)
    assert (ROOT / "docs" / "job.md").read_text() == written, "run .venv/bin/python scripts/job-reference"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_path_in_the_architecture_exists():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "rowmill" / path).exists()] == []


@pytest.mark.parametrize(
    ("section", "field", "table"),
    [
        (Job, "engine", ["auto", *ENGINES]),
        (Job, "mode", MODES),
        (InputOptions, "format", [*FORMATS, *ROW_FOR_EACH_FILE, "delta"]),
        (OutputOptions, "format", [*WRITERS, "delta"]),
    ],
)
def test_a_job_offers_what_the_tables_hold(section, field, table):
    schema = section.model_json_schema()["properties"][field]
    assert set(schema.get("anyOf", [schema])[0]["enum"]) == set(table)


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*/job.yaml")), ids=lambda file: file.parent.name)
def test_every_example_is_a_valid_job_whose_input_is_there(file):
    assert Path(Job.from_file(file).input).exists() or (file.parent / "make_table.py").exists()


def test_the_guarantees_name_tests_that_exist():
    names = re.findall(r"`(\w+/test_\w+\.py)`", (ROOT / "docs" / "guarantees.md").read_text())
    assert names and [name for name in names if not (ROOT / "tests" / name).exists()] == []
