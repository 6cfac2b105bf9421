import re
import shlex
import subprocess
import sys

import click
import pytest
from pydantic import Field, create_model

from rowmill import Job
from rowmill.cli import jobflags, jobhelp, main
from rowmill.job.job_file import load_job
from rowmill.job.sampling import Sampling
from support.commands import invoke

JOB_COMMANDS = ["run", "check", "export", "batches", "serve", "tune"]


def parsed(command, *args):
    return main.get_command(click.Context(main), command).make_context(command, list(args))


def test_the_list_of_commands_loads_no_heavy_library():
    code = "import sys; from rowmill.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"prefect", "pyarrow", "pandas", "torch", "duckdb", "aiohttp", "fsspec", "pydantic"}.isdisjoint(loaded)


@pytest.mark.parametrize("command", JOB_COMMANDS)
def test_help_has_examples_then_the_common_fields_then_the_name_of_every_field(command):
    shown = invoke(command, "--help").stdout
    places = [shown.index(part) for part in ("Example", "A Jinja template", "Options:", "--cascade.model")]
    assert places == sorted(places)
    assert [path for path in Job.field_paths() if f"--{path}" not in shown] == []
    assert max(map(len, shown.splitlines())) <= 80


def test_help_all_explains_every_field():
    shown = "".join(invoke("run", "--help-all").stdout.split())
    sections = {path.rpartition(".")[0] for path in Job.field_paths()}
    explained = [f"--{path} {field.description}" for path, field in Job.field_paths().items() if path not in sections]
    assert [text for text in explained if "".join(text.split()) not in shown] == []


@pytest.mark.parametrize("command", JOB_COMMANDS)
def test_the_examples_in_help_are_valid(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("{input: in.csv, model: m}")
    examples = re.findall(rf"^ +rowmill {command} (.*)", invoke(command, "--help").stdout.replace("\\\n", ""), re.M)
    assert examples
    for example in examples:
        given = parsed(command, *shlex.split(example, comments=True)).meta
        assert load_job(given["job_file"], given["overrides"]).model


def test_a_new_field_becomes_a_flag_and_lands_in_a_group(monkeypatch):
    sampling = create_model("Longer", __base__=Sampling, beams=(int, Field(1, description="How many beams.")))
    colour = (str, Field("red", description="Its colour."))
    job = create_model("Newer", __base__=Job, colour=colour, sampling=(sampling, sampling()))
    monkeypatch.setattr(jobflags, "Job", job)
    monkeypatch.setattr(jobhelp, "Job", job)
    assert parsed("run", "--colour", "blue", "--sampling.beams", "2").meta["overrides"] == {
        "colour": "blue",
        "sampling.beams": "2",
    }
    groups = {part.partition(":")[0]: part for part in invoke("run", "--help-all").stdout.split("\n\n")}
    assert re.search("--colour +Its colour", groups["Other fields"])
    assert re.search("--sampling.beams +How many beams", groups["How text is generated"])
    assert "Other fields:\n    --colour\n" in invoke("run", "--help").stdout
