"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import time
from typing import TYPE_CHECKING, Any

import click

from rowmill._util.humanize import printable

if TYPE_CHECKING:
    from rowmill.executors import Progress

_PLAIN_SECONDS = 10


class TerminalProgress:
    def __init__(self) -> None:
        self._bar: Any = None
        self._printed_at = self._printed_done = 0.0

    def print(self, text: str) -> None:
        """A line above the bar."""
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            click.echo(text, err=True)

    def show(self, progress: "Progress") -> None:
        if progress.started is None:
            return
        if sys.stderr.isatty():
            self._draw(progress)
            return
        # In a scheduler's log, lines thin out as the hours go by.
        elapsed = time.monotonic() - progress.started
        due = elapsed - self._printed_at >= max(_PLAIN_SECONDS, min(elapsed / 20, 300))
        if due or (progress.finished and progress.done != self._printed_done):
            self._printed_at, self._printed_done = elapsed, progress.done
            self.print(printable(progress.describe()))
        if progress.finished:  # Another step may follow.
            self._printed_at = self._printed_done = 0.0

    def _draw(self, progress: "Progress") -> None:
        if self._bar is None:
            import rich.console
            import rich.progress

            columns = (rich.progress.BarColumn(30), rich.progress.TextColumn("{task.description}", markup=False))
            self._bar = rich.progress.Progress(*columns, console=rich.console.Console(stderr=True), auto_refresh=False)
            self._bar.add_task("", total=progress.total)
            self._bar.start()
        self._bar.update(0, completed=progress.done, description=printable(progress.describe()), refresh=True)
        if progress.finished:
            self._bar.stop()
            self._bar = None
