import base64
import json
import re
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt

from rowmill import InputRefused, OutputRejected, RowmillError
from rowmill.report import plots
from support.deployed import Api, poll
from support.rows import reviews
from support.server import error, prompt_of, saying

HOSTILE = "</td><script>alert(1)</script> ![x](http://127.0.0.1:9/x.png) | **b** `c` \\| &amp; {{ 7 * 7 }}"
UNIQUE = {"input": [{"type": "expect_column_values_to_be_unique", "kwargs": {"column": "id"}}]}


class Page(HTMLParser):
    """The tags, the attributes, and the text of each table row."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.rows, self.text = set(), set(), [[""]], ""
        self.feed(html)
        self.rows = [[" ".join(cell.split()) for cell in row[1:]] for row in self.rows]

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}
        if tag == "tr":
            self.rows.append([""])
        elif tag == "td":
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        if tag == "table":
            self.rows.append([""])

    def handle_data(self, data):
        self.text += data
        self.rows[-1][-1] += data


@pytest.fixture
def run(run_flow):
    return run_flow


@pytest.fixture
def api(prefect_api):
    return Api(prefect_api)


def report(run, name="out.jsonl.report.html"):
    return Page((run.folder / name).read_text())


def unpublished(run):
    return report(run, "out.jsonl.unpublished.report.html")


def event(api, output):
    (found,) = poll(lambda: api.events(output), 60, "the event")
    return found


def test_a_run_leaves_a_page_a_summary_and_an_event_in_which_text_stays_text(run, server, api):
    server.fault = lambda body: error(400, HOSTILE) if prompt_of(body) == "review 5" else None
    manifest = run([{"text": HOSTILE}, *reviews(199)])
    artifacts = {artifact["type"]: artifact["data"] for artifact in api.of_run(manifest["flow_run"]["id"], "artifacts")}
    summary = Page(MarkdownIt("commonmark").enable("table").render(artifacts["markdown"]))
    for page in (report(run), summary):
        rows = [[cell.rpartition("/in.jsonl")[2].removeprefix("in.jsonl").strip() for cell in row] for row in page.rows]
        assert ["line 1", HOSTILE, f"echo {HOSTILE}"] in rows
        assert ["line 200", "review 198", "echo review 198"] in rows
        assert any(row[1:3] == ["1", "line 7"] and HOSTILE in row[3] for row in rows)
        assert any(row[:2] == ["line 7", "review 5"] for row in rows)
        assert not page.tags & {"script", "img", "a", "link"}
        assert not page.attributes & {"src", "href"}
    assert "Requests a second" in report(run).text
    assert f"median 2 tokens, longest {len(HOSTILE.split())}" in report(run).text
    assert artifacts["progress"] == 100
    assert api.run(manifest["flow_run"]["id"])["name"].startswith("in.jsonl → out.jsonl")
    published = event(api, run.output)
    assert published["event"] == "rowmill.output.published"
    assert (published["payload"]["rows"], published["payload"]["report"]) == (manifest["rows"], manifest["report"])


def test_a_path_can_be_copied_from_the_summary_and_no_address_becomes_a_link(run, api):
    text = "see www.example.com, a`@b.example|https://example.com/?a=1&b=<i>\\ `x@y.example`"
    output = run.folder / "me@www.example.com" / "9.41\u202fAM_`a`.jsonl"
    manifest = run([{"text": text}], output=output)
    (summary,) = [one for one in api.of_run(manifest["flow_run"]["id"], "artifacts") if one["type"] == "markdown"]
    html = MarkdownIt("commonmark").enable("table").render(summary["data"])
    assert f"Output: {output}\n" in Page(html).text
    assert [text, f"echo {text}"] in [row[1:] for row in Page(html).rows]
    # GitHub's Markdown links any address outside of code.
    assert not re.search(r"://|www\.|@", re.sub("<code>.*?</code>", "", html))


def test_a_refused_run_gets_its_own_page_until_the_next_run_publishes(run, api):
    run()
    before = (run.folder / "out.jsonl.report.html").read_bytes()
    with pytest.raises(InputRefused):
        run([{"id": "twin", "text": "a"}, {"id": "twin", "text": "b"}], checks=UNIQUE)
    (check,) = [row for row in unpublished(run).rows if row]
    assert check[:3] == ["failed", "input", "expect_column_values_to_be_unique on id"]
    assert 'line 2: "twin"' in check[3]
    assert (run.folder / "out.jsonl.report.html").read_bytes() == before
    poll(lambda: "rowmill.input.refused" in [event["event"] for event in api.events(run.output)], 60)
    run(reviews(20))
    assert [path.name for path in run.folder.glob("*.html")] == ["out.jsonl.report.html"]


def test_a_rejected_output_is_reported_with_its_failing_rows(run, server, api):
    server.fault = lambda body: error(400, "unfit") if prompt_of(body) == "review 3" else None
    with pytest.raises(OutputRejected):
        run()
    assert any(row[:2] == ["failed", "output"] and "line 4" in row[3] for row in unpublished(run).rows)
    assert event(api, run.output)["event"] == "rowmill.output.rejected"


def test_a_sample_fires_no_automation_that_waits_for_the_output(run, api):
    run(limit=2)
    assert event(api, run.folder / "out.sample.jsonl")["event"] == "rowmill.sample.published"


def test_a_failed_run_is_reported_and_no_credential_reaches_the_page_or_prefect(run, server, api):
    password = "correct-horse-battery"
    server.fault = lambda body: error(401, f"{password} is wrong")
    state = run.run_job(run.job(url=server.url.replace("//", f"//me:{password}@")), return_state=True)
    assert server.headers[0]["Authorization"] == "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
    assert "*** is wrong" in unpublished(run).text
    flow_run = str(state.state_details.flow_run_id)
    poll(lambda: "Finished in state Failed" in api.log(flow_run) and api.of_run(flow_run, "task_runs"), 60)
    kept = [api.run(flow_run), api.log(flow_run), *(api.of_run(flow_run, what) for what in ("artifacts", "task_runs"))]
    assert password not in str(kept) + unpublished(run).text
    assert "Traceback" not in api.log(flow_run)


def test_paperwork_that_fails_neither_fails_a_run_nor_hides_its_error(run, monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise ConnectionError("the server is gone")

    monkeypatch.setattr("prefect.client.orchestration.SyncPrefectClient.create_artifact", refuse)
    monkeypatch.setattr("rowmill.flows.verdicts.emit_event", refuse)
    run.server.fault = lambda body: (run.folder / "out.jsonl.report.html").mkdir(exist_ok=True)
    (run.folder / "out.jsonl.unpublished.report.html").mkdir()
    assert run()["status"] == "published"
    assert "The report could not be saved" in caplog.text
    (run.folder / "out.jsonl.report.html").rmdir()
    with pytest.raises(RowmillError, match="Did you mean text"):
        run(prompt="{{ txt }}")


def test_large_and_binary_values_leave_the_page_small(run):
    source = run.folder / "in.parquet"
    columns = {"text": ["long " * 100_000], "blob": [b"\xff" * 5000], "vector": [[0.123456789] * 3000]}
    pq.write_table(pa.table(columns), source)
    run(input=source, prompt="{{ text }} {{ blob | length }} {{ vector | length }}", output=f"{run.folder}/parts/")
    page = report(run, "parts/_report.html")
    assert "(5,000 bytes)" in page.text and '0.1235, "… 3,000 in all"]' in page.text
    assert (run.folder / "parts/_report.html").stat().st_size < 20_000


@pytest.mark.parametrize("seconds", [0.004, 7, 500, 90_000])
def test_the_throughput_plot_shows_the_rate_at_any_scale(seconds):
    timeline = [[seconds * step / 100, 1000 * min(step, 50), 0] for step in range(101)]
    (plot,) = plots.throughput(timeline)
    bars = [bar.partition("</title>")[0] for bar in plot.svg.split("<title>")[1:]]
    rates = {float(bar.replace(",", "").replace("M", "e6").replace("k", "e3")) for bar in bars}
    assert max(rates) == pytest.approx(100_000 / seconds, rel=0.01)
    assert len(bars) == 25


def test_the_report_leads_with_the_answers_and_warns_when_all_are_the_same(run, server, api, caplog):
    server.fault = lambda body: saying(json.dumps({"label": HOSTILE, "score": int(prompt_of(body)[7:]) / 20}))
    schema = {"type": "object", "properties": {"label": {"type": "string"}, "score": {"type": "number"}}}
    manifest = run(output_schema=schema, metrics={HOSTILE: "max(output.score)"})
    (summary,) = [one for one in api.of_run(manifest["flow_run"]["id"], "artifacts") if one["type"] == "markdown"]
    for page in (report(run), Page(MarkdownIt("commonmark").enable("table").render(summary["data"]))):
        landmarks = ["All 20 answers in output.label are the same", "0.95", "from 0 to 0.95, mean 0.475", "inferred"]
        assert sorted(landmarks, key=page.text.index) == landmarks
        assert not page.tags & {"script", "img", "a", "link"}
    assert "All 20 answers in output.label are the same" in caplog.text


def test_each_step_has_its_tasks_and_its_counts_in_prefect_and_in_the_report(run, server, api):
    server.fault = lambda body: error(400, "unfit") if prompt_of(body) == "review 3" else None
    steps = """
        - {name: "{a}", prompt: "{{ text }}", when: id < 10}
        - filter: id % 2 = 0
        - {name: size, model: other, prompt: "Size {{ text }}"}
    """
    manifest = run(prompt=None, steps=steps, checks={"max_failed_fraction": 0.05})
    counts = [
        ["{a}", "generate", "20", "20", "10", "1", "0", "9"],
        ["filter", "filter", "20", "11", "0", "1", "0", "0"],
        ["size", "generate", "11", "11", "0", "1", "0", "10"],
    ]
    flow_run = manifest["flow_run"]["id"]
    artifacts = api.of_run(flow_run, "artifacts")
    tables = [
        MarkdownIt("commonmark").enable("table").render(one["data"]) for one in artifacts if one["type"] == "markdown"
    ]
    assert len(tables) == 2
    for page in (report(run), *map(Page, tables)):
        assert [row for row in page.rows if row in counts] == counts
    assert any("{a}: echo review 0; size: echo Size review 0" in table for table in tables)
    assert [one["data"] for one in artifacts if one["type"] == "progress"] == [100, 100]
    names = {"{a}: plan", "{a}: probe", "{a}: chunk 1 of 1", "{a}: merge", "filter", "size: chunk 1 of 1"}
    poll(lambda: names <= {task["name"] for task in api.of_run(flow_run, "task_runs")})
    poll(lambda: "filter: 20 in, 11 out, 1 failed." in api.log(flow_run))
