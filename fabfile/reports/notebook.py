"""What a notebook shows of a run. It takes the notebook's own colours and table style."""

from __future__ import annotations

from typing import Any

from ..runs.folder import RunFolder
from ..runs.handle import Counts
from ..sweep.store import Store
from .page import render
from .sweep_summary import results_table
from .tables import tally

_ROWS_SHOWN = 10
_COLUMNS_SHOWN = 8


def progress_bar(counts: Counts, text: str) -> str:
    return render(
        "notebook.html",
        done=counts.ok + counts.failed,
        total=counts.total - counts.dropped,
        text=text,
        run=None,
    )


def run_card(folder: RunFolder, status: dict[str, Any]) -> str:
    headers, rows = (
        results_table(Store(folder), _ROWS_SHOWN, _COLUMNS_SHOWN) if folder.kind == "sweep" else ([], [])
    )
    done = status["ok"] + status["failed"]
    return render(
        "notebook.html",
        done=done,
        total=status["total"],
        text=tally(status),
        run=status,
        folder=str(folder.path),
        headers=headers,
        rows=rows,
    )
