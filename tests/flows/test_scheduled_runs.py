from datetime import date, datetime

import pytest

from rowmill import BadJob, Job
from rowmill.job.dates import dated
from support.commands import invoke
from support.deployed import write_job
from support.rows import read_rows, reviews, write_rows


@pytest.fixture
def run(run_flow):
    return run_flow


@pytest.fixture
def run_file(prefect_api):
    from rowmill.flows import infer_job_file

    return infer_job_file


@pytest.mark.parametrize(
    ("written", "filled", "store"),
    [
        ("out/{date}/a.csv", "out/2027-03-01/a.csv", "out/.rowmill"),
        ("a-{date-1}.csv", "a-2027-02-28.csv", ".rowmill"),
        ("/{date+1:%d}.csv", "/02.csv", "/.rowmill"),
        ("s3://b/x/day={date:%Y/%m/%d}/{date:%H}.csv", "s3://b/x/day=2027/03/01/02.csv", "s3://b/x/.rowmill"),
        ("100%d/{dates}.csv", "100%d/{dates}.csv", None),
    ],
)
def test_the_date_goes_into_the_paths_and_the_store_stays_above_it(written, filled, store):
    for field in ("input", "output"):
        job = dated(Job(**{"input": "in.csv", "model": "m", field: written}), datetime(2027, 3, 1, 2))
        assert (getattr(job, field), job.store) == (filled, store)


@pytest.mark.parametrize(
    "fields",
    [{"output": "{{ date }}.csv"}, {"output": "{date-1d}.csv"}, {"store": "s/{date}"}, {"output": "s3://{date}/a"}],
)
def test_a_date_that_cannot_work_is_refused(fields):
    with pytest.raises(BadJob, match=r"^(output|store): "):
        dated(Job(input="in.csv", model="m", **fields))


def test_the_next_day_pays_only_for_its_new_rows_even_after_a_fresh_run(run, server):
    write_rows(run.folder / "2027-01-01" / "in.jsonl", reviews(5))
    write_rows(run.folder / "2027-01-02" / "in.jsonl", reviews(6))
    job = run.job(input=run.folder / "{date}" / "in.jsonl", output=None)
    run.run_job(job, date=date(2027, 1, 1), fresh=True)
    server.forget()
    manifest = run.run_job(job, date=date(2027, 1, 2))
    assert server.prompts == ["review 5"]
    assert len(read_rows(run.folder / "2027-01-02" / "in_output.jsonl")) == 6
    assert manifest["flow_run"]["name"].startswith("2027-01-02/in.jsonl → in_output.jsonl")


def test_a_run_of_a_job_file_overrides_single_fields(run_file, server, tmp_path):
    write_rows(tmp_path / "in.jsonl", reviews(3))
    job = write_job(tmp_path, url=server.url, output="{date}.jsonl", sampling={"max_tokens": 5, "stop": "END"})
    run_file(job, prompt="Say {{ id }}", overrides={"sampling.max_tokens": 7}, date="2027-01-31", limit=2)
    assert [row["output"] for row in read_rows(tmp_path / "2027-01-31.sample.jsonl")] == ["echo Say 0", "echo Say 1"]
    assert (server.bodies[0]["max_tokens"], server.bodies[0]["stop"]) == (7, ["END"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"overrides": {"promt": "x"}}, "Did you mean prompt"),
        ({"date": "31.1.2027"}, "Write it as 2027-01-31"),
        ({"date": "2027-01-31"}, "neither input nor output has"),
        ({"api_key_block": "absent"}, "no Prefect Secret block absent"),
    ],
)
def test_a_form_that_is_filled_in_wrongly_says_how(run_file, server, tmp_path, fields, message):
    with pytest.raises(BadJob, match=message):
        run_file(write_job(tmp_path, url=server.url), **fields)


def test_every_field_of_both_forms_is_described(run_file, flow):
    for form in (run_file.parameters, flow.parameters):
        sections = [form.properties, *(section["properties"] for section in form.definitions.values())]
        fields = [field for section in sections for field in section.values()]
        whole = [form.definitions.get(field.get("$ref", "").rpartition("/")[2], {}) | field for field in fields]
        assert [field for field in whole if not field.get("description")] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cron", "nightly"], "--cron: nightly is not a schedule"),
        (["--timezone", "Europe/Berln"], "Did you mean Europe/Berlin"),
        (["--url", "http://me:hunter2-hunter2@127.0.0.1:9/v1"], "url: it holds a credential"),
        (["--engine-options.hf_token", "hunter2-hunter2"], "it holds a credential"),
        (["--output", "{date-1d}.csv"], "is not a date"),
        (["--name", "a/b"], "Choose another with --name"),
    ],
)
def test_serve_refuses_now_what_would_fail_at_night(prefect_api, tmp_path, flags, message):
    result = invoke("serve", write_job(tmp_path), *flags)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert "hunter2" not in result.stderr
