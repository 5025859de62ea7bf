"""Tables of nodes and runs."""

from collections import Counter
from typing import Any

from ..runs.handle import Counts
from .text import duration, size, table

RUN_COUNTS = ("total", "ok", "failed", "running", "queued")


def node_table(nodes: list[dict[str, Any]]) -> str:
    return table(["node", "state", "busy", "load", "memory free", "disk free", "GPUs"], map(_node_row, nodes))


def _node_row(node: dict[str, Any]) -> list[Any]:
    state = "unreachable" if not node["reachable"] else "not ready" if node["error"] else "up"
    if node["busy"] is None:
        return [node["alias"], state, *[None] * 5]
    memory = [size(node[key] * 1e6) if node[key] else "?" for key in ("memory_free_mb", "memory_mb")]
    gpus = ", ".join(f"{count} × {name}" for name, count in Counter(node["gpus"]).items())
    busy = f"{node['busy']}/{node['slots']}"
    return [
        node["alias"],
        state,
        busy,
        node["load"],
        " of ".join(memory),
        size(node["disk_free_mb"] * 1e6),
        gpus,
    ]


def run_table(runs: list[dict[str, Any]]) -> str:
    columns = ["run", "kind", "state", *RUN_COUNTS]
    return table(columns, ([run[column] for column in columns] for run in runs))


def tally(run: dict[str, Any]) -> str:
    others = {"failed": run["failed"], "running": run["running"], "not run yet": run["queued"]}
    parts = [f"{run['ok']:,} of {run['total']:,} ok", *(f"{n:,} {what}" for what, n in others.items() if n)]
    return f"{run['run']}: {', '.join(parts)}."


def headline(counts: Counts, seconds_left: float | None) -> str:
    parts = [f"{counts.ok + counts.failed:,}/{counts.total:,} done"]
    parts += [f"{counts.failed:,} failed"] if counts.failed else []
    parts.append(f"{counts.running:,} running")
    if seconds_left is not None and counts.queued + counts.running:
        parts.append(f"ETA {duration(seconds_left)}")
    return ", ".join(parts)
