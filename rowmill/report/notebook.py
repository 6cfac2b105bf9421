"""What a Jupyter cell shows. It is plain HTML, so it needs no widgets and is still there when the file is reopened."""

import html
import sys
import warnings
from importlib import import_module
from typing import Any

from rowmill.executors import Progress
from rowmill.report.page import template
from rowmill.report.summary import summary
from rowmill.report.survey import Survey


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def silence_widget_warning() -> None:
    """The hub and transformers import tqdm, which warns in a kernel without ipywidgets, though Rowmill needs none."""
    if in_notebook():
        with warnings.catch_warnings(action="ignore"):
            import_module("tqdm.auto")


class NotebookProgress:
    """Make it on the cell's own thread: that fixes which cell it shows in, and updates may then come from any."""

    def __init__(self) -> None:
        from IPython.display import display

        self._shown = ""
        self._handle = display(_bundle(""), raw=True, display_id=True)

    def say(self, words: str) -> None:
        """A bar with no known end."""
        self._update(_bundle(words, "<progress></progress>"))

    def show(self, progress: Progress) -> None:
        if progress.started is not None:
            bar = f'<progress value="{progress.done}" max="{progress.total}"></progress>'
            self._update(_bundle(progress.describe(), bar))
        elif progress.total:
            self.say("Starting the engine")

    def close(self) -> None:
        self._update(_bundle(""))

    def _update(self, bundle: dict[str, str]) -> None:
        if self._handle and bundle["text/html"] != self._shown:
            self._shown = bundle["text/html"]
            self._handle.update(bundle, raw=True)


def result_html(manifest: dict[str, Any], survey: Survey) -> str:
    headline, _, details = summary(manifest).partition("\n")
    rows = manifest["rows"]["total"]
    return template("result.html").render(headline=headline, details=details, samples=survey.samples, rows=rows)


def _bundle(words: str, bar: str = "") -> dict[str, str]:
    return {"text/plain": words, "text/html": f"{bar} {html.escape(words)}".strip()}
