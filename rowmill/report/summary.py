"""A manifest in a few lines, for people."""

from typing import Any

from rowmill._util.files import Location
from rowmill._util.humanize import count, duration, printable
from rowmill.report.steps import metrics_shown, steps_shown, steps_table


def summary(manifest: dict[str, Any]) -> str:
    rows, tokens, chunks, output = (manifest[name] for name in ("rows", "tokens", "chunks", "output"))
    kinds = [f"{rows[name]:,} {name}" for name in ("inferred", "reused", "failed", "empty") if rows[name]]
    steps = steps_shown(manifest)
    lines = {} if steps else {"Rows": ", ".join(kinds) or "none"}
    if manifest["status"] != "partial":
        lines["Chunks"] = f"{chunks['total'] - chunks['cached']:,} run, {chunks['cached']:,} Cached"
    if any(tokens.values()):
        lines["Tokens"] = f"{tokens['prompt']:,} in, {tokens['completion']:,} out"
    if rows["truncated"]:
        lines["Cut off"] = f"{count(rows['truncated'], 'answer')} reached max_tokens"
    if output and output["neutralised_cells"]:
        lines["Formulas"] = (
            f"{count(output['neutralised_cells'], 'cell')} neutralised with a leading ' "
            "(output_options.neutralise_formulas)"
        )
    # The failure budget is always there, and the row counts above show it.
    results = [
        result for side in manifest["checks"].values() for result in side if result["name"] != "max_failed_fraction"
    ]
    if results:
        passed = sum(result["passed"] for result in results)
        lines["Checks"] = f"{passed} of {len(results)} passed"
    failures = [
        f"  {'Failed':9}{count(error['rows'], 'row')}, first {error['first']}: {_line(error['message'])}"
        for error in list(manifest["errors"].values())[:5]
    ]
    details = [f"  {name:9}{text}" for name, text in lines.items()]
    report = [f"  {'Report':9}{_short(manifest['report'])}"] if manifest["report"] else []
    metrics = [f"  {'Metric':9}{name} = {value}" for name, value in metrics_shown(manifest).items()]
    return printable("\n".join([headline(manifest), *metrics, *_steps(steps), *details, *failures, *report]))


def _steps(steps: list[dict[str, Any]]) -> list[str]:
    if not steps:
        return []
    header, rows = steps_table(steps)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    aligned = (
        [cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(row)]
        for row in (header, *rows)
    )
    return ["  " + "  ".join(row) for row in aligned]


def headline(manifest: dict[str, Any]) -> str:
    rows, seconds = count(manifest["rows"]["total"], "row"), duration(manifest["timings"]["total"])
    if manifest["output"] is None:
        return f"Finished {rows} in {seconds}."
    if manifest["status"] == "partial":
        waiting = f"{manifest['unanswered']:,} of them not answered yet"
        return f"Wrote {rows} to {_short(manifest['output']['path'])}, {waiting}."
    return f"Published {rows} to {_short(manifest['output']['path'])} in {seconds}."


def _line(message: str) -> str:
    return " ".join(message.split())[:200]


def _short(url: str) -> str:
    return url if "://" in url else str(Location.of(url))
