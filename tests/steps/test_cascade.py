"""Whole cascades, on made-up models whose labels are known for every row."""

import json

import numpy as np
import pytest

import rowmill
from rowmill.errors import RowmillError
from rowmill.job.cascade import cheap_job
from rowmill.job.steps import model_jobs
from support.commands import invoke
from support.labels import TOPICS, Models, item_of, items
from support.models import CHAT
from support.rows import read_rows, write_rows
from support.server import error, is_control, saying

ROWS = 1500


class Cascades:
    def __init__(self, run, server):
        self.run, self.server = run, server
        server.fault = self.models = Models()
        write_rows(run.input, items(range(ROWS)))

    def fields(self, **cascade):
        cheap = {"model": "cheap", "url": self.server.url} | cascade
        return {"model": "main", "prompt": "Topic of {{ text }}?", "choices": TOPICS, "cascade": cheap}

    def __call__(self, rows=None, fields=None, **cascade):
        self.manifest = self.run(rows, **self.fields(**cascade) | (fields or {}))
        return self.manifest["cascades"]["output"]

    def use(self, models):
        self.server.fault = self.models = models

    def asked(self, model):
        return [item_of(body) for body in self.server.bodies if body["model"] == model]

    def sources(self, source):
        return {row["id"] for row in self.run.rows if row["output_source"] == source}

    def agreement(self):
        return np.mean([row["output"] == self.models.labels[row["id"]] for row in self.run.rows])

    def job_file(self, **cascade):
        fields = {"input": "in.jsonl", "output": "out.jsonl", "url": self.server.url, **self.fields(**cascade)}
        (self.run.folder / "job.yaml").write_text(json.dumps(fields))
        return self.run.folder / "job.yaml"


@pytest.fixture
def cascade(run, server):
    return Cascades(run, server)


@pytest.mark.parametrize("mode", ["embed", "generate"])
def test_it_spares_rows_within_the_target_and_a_rerun_gives_the_same_bytes_for_no_request(cascade, run, server, mode):
    outcome = cascade(mode=mode)
    assert sorted(cascade.asked("main")) == sorted(cascade.sources("main"))
    assert sorted(cascade.asked("cheap")) == list(range(ROWS))
    assert [body["model"] for body in server.bodies[:ROWS]] == ["cheap"] * ROWS
    assert outcome["spared"] == cascade.manifest["rows"]["spared"] == len(cascade.sources("cheap")) > 0.45 * ROWS
    assert 0.95 <= cascade.agreement() < 1
    assert all(row["output"] == TOPICS[np.argmax(row["output_probabilities"])] for row in run.rows)
    assert sum(label["rows"] for label in outcome["labels"]) == outcome["calibration_rows"] == 300
    before = run.output.read_bytes()
    server.stop()
    assert cascade(mode=mode) == outcome | {"prompt_tokens": 0}
    assert run.output.read_bytes() == before


def test_an_embedding_is_of_the_rows_text_without_the_instructions(cascade, server):
    cascade(mode="embed")
    assert {body["input"] for body in server.bodies if "input" in body} == {f"item {n}" for n in range(ROWS)}


def test_an_input_sorted_by_label_gives_the_same_labels_for_the_same_requests(cascade, run):
    cascade(mode="embed")
    asked, rows = set(cascade.asked("main")), run.rows
    in_order = sorted(range(ROWS), key=cascade.models.labels.__getitem__)
    cascade(items(in_order), {"store": run.folder / "other"}, mode="embed")
    assert (set(cascade.asked("main")), sorted(run.rows, key=lambda row: row["id"])) == (asked, rows)


def test_a_repeated_row_weighs_as_often_as_it_stands_there(cascade):
    cascade.models.seen[0] = -10 * cascade.models.scores[0]
    cascade(items([*range(ROWS), *[0] * 300]))
    assert cascade.agreement() >= 0.95


def test_rows_that_the_cheap_model_cannot_tell_apart_are_in_the_sample_too(cascade):
    models, alike = Models(noise=0), np.arange(3000) < 1200
    models.scores[~alike] += 20 * (models.scores[~alike] == models.scores[~alike].max(axis=1, keepdims=True))
    models.seen = np.where(alike[:, None], 0, models.scores)
    cascade.use(models)
    assert cascade(items(range(3000)), mode="embed")["spared"] > 1500
    assert cascade.agreement() >= 0.95


@pytest.mark.parametrize("after", [700, ROWS + 150, ROWS + 600])
def test_a_stopped_run_goes_on_to_the_same_output(cascade, run, server, after):
    cascade(fields={"store": run.folder / "unbroken"}, mode="embed")
    whole, requests = run.output.read_bytes(), len(server.bodies)
    server.fault = lambda body: error(401) if len(server.bodies) > after else cascade.models(body)
    with pytest.raises(RowmillError, match="401"):
        cascade(fields={"concurrency": 4}, mode="embed")
    server.fault = cascade.models
    cascade(mode="embed")
    assert run.output.read_bytes() == whole
    assert requests - after <= len(server.bodies) <= requests - after + 4


def test_stored_answers_of_the_main_model_win_and_serve_a_job_without_the_cascade(cascade, run):
    run(**cascade.fields() | {"cascade": None}, limit=200)
    cascade()
    assert cascade.sources("main") >= set(range(200))
    assert min(cascade.asked("main")) >= 200
    spared = cascade.sources("cheap")
    run(**cascade.fields() | {"cascade": None})
    assert (set(cascade.asked("main")), cascade.agreement()) == (spared, 1)
    assert "output_source" not in run.rows[0]
    assert cascade()["unused"] == "the store has all of the main model's answers"


def test_a_higher_agreement_asks_only_the_main_model_and_only_for_more_rows(cascade):
    cascade(agreement=0.9)
    asked = cascade.sources("main")
    cascade(agreement=0.97)
    assert (cascade.asked("cheap"), set(cascade.asked("main"))) == ([], cascade.sources("main") - asked)
    assert cascade.agreement() >= 0.97


def test_fresh_asks_both_models_again_and_prune_keeps_what_a_rerun_needs(cascade, run, server):
    cascade()
    asked = len(server.bodies)
    cascade(fields={"fresh": True})
    assert len(server.bodies) == asked
    assert f"Removed {asked:,} answers" in invoke("store", "prune", run.store, "--older-than", 0).stdout
    cascade()
    assert server.bodies == []


@pytest.mark.parametrize("mode", ["embed", "generate"])
def test_a_cheap_model_that_is_no_help_labels_no_row(cascade, mode):
    cascade.use(Models(noise=20))
    assert cascade(mode=mode)["unused"].startswith("the cheap model is no help")
    assert (len(cascade.asked("main")), cascade.agreement()) == (ROWS, 1)


def test_a_sample_is_too_small_for_it_and_asks_only_the_main_model(cascade, server):
    flags = ["--limit", 50, "--no-prefect"]
    summary = " ".join(invoke("run", cascade.job_file(), *flags).stderr.split())
    assert "Every row went to the main model: the data is too small, with 50 distinct requests" in summary
    assert "The cheap model was not asked." in summary
    assert [body["model"] for body in server.bodies] == ["main"] * 50


def test_a_rare_label_that_fares_badly_is_named(cascade, caplog):
    cascade.use(Models(shift=(0, 0, 0, -1.5)))
    cascade.models.seen[:, 3] = -9
    outcome = cascade(agreement=0.9)
    assert outcome["labels"][3]["kept"] < outcome["labels"][3]["rows"] / 2
    assert "keeps far less of the main model's Science" in caplog.text


def test_rows_that_the_cheap_model_fails_go_to_the_main_one(cascade, server):
    unfit = set(range(0, ROWS, 7))
    server.fault = lambda body: error(413) if "input" in body and item_of(body) in unfit else cascade.models(body)
    assert "The cheap model failed 215 rows" in cascade(mode="embed")["warnings"][0]
    assert cascade.sources("main") >= unfit
    assert (cascade.manifest["rows"]["failed"], bool(cascade.sources("cheap"))) == (0, True)


def test_rows_of_the_sample_that_the_main_model_fails_are_named_as_a_cause(cascade, server):
    unfit = range(5, ROWS, 50)
    server.fault = lambda body: (
        error(413) if body["model"] == "main" and item_of(body) in unfit else cascade.models(body)
    )
    outcome = cascade(fields={"checks": {"max_failed_fraction": 1}})
    failed = 300 - sum(label["rows"] for label in outcome["labels"])
    assert f"The main model failed {failed} rows of the calibration sample" in outcome["warnings"][-1]


def test_the_jobs_own_model_is_refused_as_the_cheap_one_unless_it_has_its_own_prompt(cascade, run):
    with pytest.raises((RowmillError, ValueError), match="would save nothing"):
        run.job(**cascade.fields(model="main"))
    assert cheap_job(run.job(**cascade.fields(model="main", prompt="{{ text }}"))).prompt == "{{ text }}"


def test_the_main_model_needs_no_probabilities(cascade, run, server):
    def reply(body):
        if body["model"] == "cheap":
            return cascade.models(body)
        return None if is_control(body) else saying(json.dumps({"label": cascade.models.labels[item_of(body)]}))

    server.fault = reply
    assert cascade(mode="embed")["spared"] > 0.45 * ROWS
    assert all((row["output_confidence"] is None) == (row["output_source"] == "main") for row in run.rows)


def test_check_and_export_ask_nothing_and_export_has_the_cheap_labels(cascade, run, server):
    assert rowmill.check(cascade.job_file(model=CHAT)).steps[0].tokens is not None
    job = cascade.job_file()
    assert rowmill.check(job).stored == 0
    exported = invoke("export", job).output
    assert "1,500 of them not answered yet" in exported
    assert "No row has a cheap label" in exported
    assert server.bodies == []
    cascade()
    server.stop()
    assert invoke("export", job).exit_code == invoke("check", job).exit_code == 0
    assert read_rows(run.folder / "out.partial.jsonl") == run.rows


def test_a_step_has_its_own_cascade_over_the_rows_that_it_asks(cascade, run):
    topic = {"name": "topic", "when": "id >= 100", **cascade.fields()}
    manifest = run(prompt=None, steps=[topic, {"filter": "topic_source = 'cheap'"}])
    assert manifest["cascades"]["topic"]["rows"] == ROWS - 100
    assert manifest["cascades"]["topic"]["spared"] == manifest["steps"][0]["spared"] == len(run.rows) > 0


def test_the_cheap_models_key_goes_only_to_its_server_and_into_no_file(cascade, run, server, monkeypatch):
    monkeypatch.setenv("MAIN_KEY", "key-of-the-main")
    url = server.url.replace("//", "//me:word-of-the-cheap@")
    cascade(fields={"api_key_env": "MAIN_KEY"}, url=url)
    sent = {
        (body["model"], head["Authorization"][:6]) for body, head in zip(server.bodies, server.headers, strict=True)
    }
    assert sent == {("main", "Bearer"), ("cheap", "Basic ")}
    files = [path for path in run.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if b"-of-the-" in path.read_bytes()]


def test_a_step_with_another_cheap_server_or_model_inherits_neither_key_nor_revision(run):
    top = {"model": "a", "url": "http://127.0.0.1:1", "api_key_env": "KEY_A", "revision": "1"}
    changes = [{"agreement": 0.9}, {"url": "http://127.0.0.1:2"}, {"model": "b"}]
    steps = [{"name": f"s{at}", "prompt": "{{ text }}", "cascade": change} for at, change in enumerate(changes)]
    cheap = map(cheap_job, model_jobs(run.job(prompt=None, choices=TOPICS, cascade=top, steps=steps)))
    assert [(job.api_key_env, job.revision) for job in cheap] == [("KEY_A", "1"), (None, "1"), ("KEY_A", None)]


def test_a_caption_beside_an_image_can_be_embedded(run):
    fields = {"prompt": None, "input_column": "caption", "image_column": "picture", "choices": TOPICS}
    cheap = cheap_job(run.job(**fields, cascade={"model": "small", "mode": "embed"}))
    assert (cheap.input_column, cheap.image_column, cheap.truncate) == ("caption", None, True)


def test_the_flow_publishes_the_same_and_its_report_has_the_share_the_bound_and_each_label(run_flow, cascade):
    outcome = cascade(fields={"store": run_flow.folder / "direct"})
    direct = run_flow.output.read_bytes()
    manifest = run_flow(**cascade.fields())
    assert (run_flow.output.read_bytes(), manifest["cascades"]["output"]) == (direct, outcome)
    page = (run_flow.folder / "out.jsonl.report.html").read_text()
    assert f"{outcome['spared']:,} of 1,500 rows spared" in page
    assert "At least 95% of rows agree with the main model, at 95% confidence" in page
    assert all(f"{label['kept'] / label['rows']:.0%}" in page for label in outcome["labels"])
