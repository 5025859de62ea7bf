"""The progress of `put` and `get`: a bar for each node on a terminal, and now and then a plain line anywhere else."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator

from ..debug import start_thread
from ..deploy.copy import Tally
from ..reports.text import duration, printable, size

_FRAME_SECONDS = 0.15
_FIRST_LINE_SECONDS = 2
_LONGEST_SILENCE = 60


@contextlib.contextmanager
def copy_progress(tallies: dict[str, Tally], wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    began, ended = time.monotonic(), threading.Event()

    def show() -> None:
        with contextlib.suppress(OSError), _bars(tallies) as redraw:
            while redraw and not ended.wait(_FRAME_SECONDS):
                redraw()
            while not ended.wait(
                min(_LONGEST_SILENCE, max(_FIRST_LINE_SECONDS, (time.monotonic() - began) / 10))
            ):
                done, total = _sums(tallies.values())
                line = f"[{duration(time.monotonic() - began)}] {size(done)} of {size(total or 0)}"
                if relayed := _relayed(tallies.values()):
                    line += f", {size(relayed)} of it relayed"
                print(line, file=sys.stderr, flush=True)

    thread = start_thread(show)
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _sums(tallies: Collection[Tally]) -> tuple[int, int | None]:
    """The total counts the nodes that have answered, and is None until one has."""
    totals = [tally.total for tally in tallies if tally.total is not None]
    return sum(tally.done for tally in tallies), sum(totals) if totals else None


def _relayed(tallies: Collection[Tally]) -> int:
    return sum(tally.report.relayed_bytes for tally in tallies)


@contextlib.contextmanager
def _bars(tallies: dict[str, Tally]) -> Iterator[Callable[[], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(24),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}"),
    )
    rows = {"all nodes": list(tallies.values())} if len(tallies) > 1 else {}
    rows |= {alias: [tally] for alias, tally in list(tallies.items())[: max(1, console.height - 3)]}
    with progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
    ) as bars:
        tasks = {bars.add_task(printable(name), total=None, note=""): each for name, each in rows.items()}

        def redraw() -> None:
            for task, each in tasks.items():
                done, total = _sums(each)
                bars.update(task, completed=done, total=total, note="relayed" if _relayed(each) else "")
            bars.refresh()

        yield None if console.is_dumb_terminal else redraw
