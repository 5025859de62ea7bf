"""A run's progress, for a caller who asks: a bar in a notebook or on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..reports.tables import headline, oldest_lines
from ..reports.text import duration, printable
from ..runs.handle import Counts
from ..sweep.engines.base import Progress

if TYPE_CHECKING:
    from rich.console import RenderableType

_FIRST_LINE_SECONDS = 2
_LONGEST_SILENCE = 60


@contextlib.contextmanager
def progress_display(wanted: bool | None) -> Iterator[Callable[[Counts, Progress], None]]:
    """If the caller has not said, only a notebook gets one."""
    if wanted is not False and _in_notebook():
        yield _NotebookDisplay()
    elif wanted:
        with contextlib.closing(_TerminalDisplay()) as display:
            yield display
    else:
        yield lambda counts, progress: None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _NotebookDisplay:
    """Plain HTML that is replaced in place, so it needs no widget extension."""

    def __init__(self) -> None:
        self._output = sys.modules["IPython"].display.DisplayHandle()
        self._shown = ""

    def __call__(self, counts: Counts, progress: Progress) -> None:
        from ..reports.notebook import progress_bar

        text = headline(counts, progress.seconds_left, progress.overdue)
        if text != self._shown:
            draw = self._output.update if self._shown else self._output.display
            draw({"text/html": progress_bar(counts, text), "text/plain": text}, raw=True)
            self._shown = text


class _TerminalDisplay:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._next_line = self._began + _FIRST_LINE_SECONDS
        self._next_frame = self._remind_at = 0.0
        self._last_counts: tuple[int, ...] = ()
        self._live: Any = None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=False)
            if not console.is_dumb_terminal:
                self._live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
                self._live.start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._live:
                self._live.stop()

    def __call__(self, counts: Counts, progress: Progress) -> None:
        now = time.monotonic()
        state = counts.ok, counts.failed, counts.running, progress.overdue
        if self._live and now >= self._next_frame:
            self._next_frame = now + 0.15
            with contextlib.suppress(OSError):
                self._live.update(self._frame(counts, progress), refresh=True)
        elif (
            not self._live
            and now >= self._next_line
            and (state != self._last_counts or self._must_remind(now, progress))
        ):
            self._last_counts = state
            self._remind_at = now + max(_LONGEST_SILENCE, (now - self._began) / 2)
            self._next_line = now + min(_LONGEST_SILENCE, max(_FIRST_LINE_SECONDS, (now - self._began) / 10))
            with contextlib.suppress(OSError):
                line = headline(counts, progress.seconds_left, progress.overdue)
                overdue = [cell for cell in progress.oldest if cell["slow"]]
                if overdue:
                    line = "\n  ".join([line, *oldest_lines(overdue, progress.overdue)])
                elif progress.oldest:
                    line += f"; oldest: {oldest_lines(progress.oldest, 0)[0]}"
                print(f"[{duration(now - self._began)}] {line}", file=sys.stderr, flush=True)

    def _must_remind(self, now: float, progress: Progress) -> bool:
        return bool(progress.overdue) and now >= self._remind_at

    def _frame(self, counts: Counts, progress: Progress) -> RenderableType:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        top = Table.grid(padding=(0, 2))
        bar = ProgressBar(max(1, counts.total - counts.dropped), counts.ok + counts.failed, width=24)
        top.add_row(
            bar,
            Text(headline(counts, progress.seconds_left, progress.overdue)),
            Text(duration(time.monotonic() - self._began), "dim"),
        )
        oldest = [
            Text(
                f"{'' if at else 'oldest:':8}{line}",
                "yellow" if at < progress.overdue else "dim",
                no_wrap=True,
                overflow="ellipsis",
            )
            for at, line in enumerate(oldest_lines(progress.oldest, progress.overdue))
        ]
        room = max(1, self._live.console.height - 4 - len(oldest))
        # If not all fit, those in trouble come first.
        nodes = sorted(progress.nodes, key=lambda node: len(progress.nodes) > room and node.state == "up")
        grid = Table.grid(padding=(0, 2))
        for node in nodes[:room]:
            slots = "●" * node.running + "·" * (node.slots - node.running) if node.slots <= 16 else ""
            grid.add_row(
                Text(printable(node.alias)),
                Text(slots or f"{node.running}/{node.slots}", "green"),
                Text(f"{node.done:,} done"),
                Text(f"{node.waiting:,} queued"),
                Text("" if node.state == "up" else node.state, "yellow"),
            )
        more = [Text(f"and {len(nodes) - room} more nodes", "dim")] if len(nodes) > room else []
        return Group(top, grid, *more, *oldest)
