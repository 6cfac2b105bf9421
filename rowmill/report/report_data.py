"""A run's manifest in the words that both the page and the Markdown use."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rowmill._util.humanize import count, duration
from rowmill.report.cascade import CascadeShown, cascades_shown
from rowmill.report.hosted import adaptations_shown, cost_shown
from rowmill.report.spread import Spread
from rowmill.report.steps import metrics_shown, steps_shown, steps_table
from rowmill.report.survey import Survey
from rowmill.store.servers import Server

_HEADLINES = {
    "published": "Published",
    "refused": "Input refused",
    "rejected": "Output rejected",
    "failed": "Failed",
    "stopped": "Stopped",
    "pending": "Waiting for the provider",
}


@dataclass(frozen=True)
class ReportData:
    """Holds users' text as it is: whoever shows it escapes it."""

    manifest: dict[str, Any]
    """A run that ended early lacks its later stages' sections."""
    output: str
    error: str = ""
    survey: Survey = field(default_factory=Survey)
    timelines: Mapping[str | None, Sequence[tuple[float, int, int]]] = field(default_factory=dict)
    """By step."""
    spreads: Sequence[Spread] = ()
    warnings: Sequence[str] = ()
    """About the answers."""

    @property
    def status(self) -> str:
        return self.manifest["status"]

    @property
    def headline(self) -> str:
        return _HEADLINES[self.status]

    @property
    def title(self) -> str:
        return posixpath.basename(self.output)

    @property
    def outcome(self) -> str:
        seconds = duration(self.manifest["timings"]["total"])
        if self.status == "published":
            sample = "A sample of " if self.manifest["limit"] else ""
            return f"{sample}{count(self.manifest['rows']['total'], 'row')} in {seconds}."
        kept = " The answers that had arrived are stored, and the next run goes on from them."
        return f"Ended after {seconds}. Any earlier output is as it was.{kept if self.asked else ''}"

    @property
    def asked(self) -> int:
        return self.manifest.get("requests", {}).get("asked", 0)

    @property
    def cost(self) -> str | None:
        return cost_shown(self.manifest)

    @property
    def metrics(self) -> dict[str, str]:
        return metrics_shown(self.manifest)

    @property
    def cascades(self) -> list[CascadeShown]:
        return cascades_shown(self.manifest)

    @property
    def steps(self) -> tuple[list[str], list[list[str]]]:
        return steps_table(steps_shown(self.manifest))

    @property
    def counts(self) -> dict[str, int]:
        if "rows" not in self.manifest:
            return {"requests done": self.asked} if self.asked else {}
        rows, tokens = self.manifest["rows"], self.manifest["tokens"]
        always = {"rows": rows["total"], **{name: rows[name] for name in ("inferred", "reused", "failed")}}
        others = {"spared": rows.get("spared"), "empty": rows["empty"], "cut off": rows["truncated"]}
        if self.manifest["job"].get("steps"):  # The table of steps has the rest.
            always, others = {"rows": rows["total"], "failed": rows["failed"]}, {"cut off": rows["truncated"]}
        others |= {"tokens in": tokens["prompt"], "tokens out": tokens["completion"]}
        others |= {"cached tokens": tokens.get("cached"), "reasoning tokens": tokens.get("reasoning")}
        return always | {name: number for name, number in others.items() if number}

    @property
    def checks(self) -> list[dict[str, Any]]:
        """Broken ones first, each with its `side` and a `verdict`: failed, warning or passed."""
        checks = [
            check | {"side": side, "verdict": "passed" if check["passed"] else _broken(check)}
            for side, results in self.manifest.get("checks", {}).items()
            for check in results
        ]
        return sorted(checks, key=lambda check: ("failed", "warning", "passed").index(check["verdict"]))

    @property
    def errors(self) -> list[dict[str, Any]]:
        kinds = [error | {"kind": kind} for kind, error in self.manifest.get("errors", {}).items()]
        return sorted(kinds, key=lambda error: -error["rows"])

    @property
    def facts(self) -> dict[str, str]:
        manifest, job, model = self.manifest, self.manifest["job"], self.manifest["model"]
        urls = job["url"] if isinstance(job["url"], list) else [job["url"]]
        stages = (f"{name.replace('_', ' ')} {duration(seconds)}" for name, seconds in manifest["timings"].items())
        models = {step["name"]: step["model"] for step in manifest.get("steps", ()) if step["model"]}
        facts = {
            "Input": job["input"],
            "Read": _part_read(job["input_options"], manifest.get("input", {}).get("version")),
            "Output": self.output,
            "Store": manifest["store"]["path"],
            "Model": "; ".join(f"{name}: {_model(one)} on {one['engine']}" for name, one in models.items())
            if job.get("steps")
            else _model(model),
            "Engine": "" if job.get("steps") else ", ".join(filter(None, (model["engine"], *urls))),
            "Answered by": "; ".join(map(_server, manifest.get("answered_by", ()))),
            "Adapted": adaptations_shown(manifest),
            "Where": job.get("where"),
            "Mode": "" if job.get("steps") else job["mode"],
            "System prompt": job["system"],
            "Language": job.get("language"),
            "Query": job.get("query"),
            "Prompt": job["prompt"]
            or "\n".join("{role}: {content}".format(**turn) for turn in job.get("messages", ())),
            "Started": f"{manifest['started_at'][:19].replace('T', ' ')} UTC",
            "Time": ", ".join(stages),
            "Prefect run": manifest.get("flow_run", {}).get("id"),
            "Versions": ", ".join(f"{name} {version}" for name, version in manifest["versions"].items()),
        }
        return {name: text for name, text in facts.items() if text}


def _model(model: dict[str, Any]) -> str:
    return " at ".join(filter(None, (model["name"], model["revision"])))


def _broken(check: dict[str, Any]) -> str:
    return "failed" if check["blocking"] else "warning"


def _server(server: dict[str, Any]) -> str:
    return f"{Server(server['urls'], server['model_roots'])}: {count(server['answers'], 'answer')}"


def _part_read(options: dict[str, Any], version: str | int | None) -> str:
    chosen = {name: options.get(name) for name in ("table", "query", "config", "split")} | {"version": version}
    return ", ".join(f"{name} {value}" for name, value in chosen.items() if value is not None)
