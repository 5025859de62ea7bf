"""The tables of `status`: nodes, their GPUs, and what is loading them."""

from collections import Counter
from typing import Any

from ..inventory.names import fold_reasons
from ..protocol.gpus import Gpu
from .text import printable, size, table


def node_tables(nodes: list[dict[str, Any]]) -> list[str]:
    columns = ["node", "state", "busy", "load", "memory free", "disk free", "GPUs"]
    rows = list(map(_node_row, nodes))
    if any(node["speed"] for node in nodes):
        columns.append("speed")
        rows = [[*row, node["speed"]] for row, node in zip(rows, nodes, strict=True)]
    gpus = [[node["alias"], *_gpu_row(gpu)] for node in nodes for gpu in node["devices"] or ()]
    top = [
        [
            node["alias"],
            each["pid"],
            each["user"],
            f"{each['cpu_percent']}%",
            _size(each["memory_mb"]),
            printable(each["program"]),
        ]
        for node in nodes
        for each in node["top"] or ()
    ]
    tables = [
        (columns, rows),
        (["node", "GPU", "name", "memory used", "use", "used by"], gpus),
        (["node", "process", "user", "CPU", "memory", "program"], top),
    ]
    return [*(table(heads, body) for heads, body in tables if body), *filter(None, [_reasons(nodes)])]


def _reasons(nodes: list[dict[str, Any]]) -> str:
    """Why cells wait on each node, or would."""
    reasons = {
        node["alias"]: f"cells wait: {'; '.join(node['waiting'])}" if node["waiting"] else node["closed"]
        for node in nodes
        if node["waiting"] or node["closed"]
    }
    return printable("\n".join(fold_reasons(reasons)))


def _size(megabytes: int | None) -> str:
    return "?" if megabytes is None else size(megabytes * 1e6)


def _node_row(node: dict[str, Any]) -> list[Any]:
    state = "unreachable" if not node["reachable"] else "not ready" if node["error"] else "up"
    state = "paused" if state == "up" and node["closed"] else state
    if node["busy"] is None:
        return [node["alias"], state, *[None] * 5]
    return [
        node["alias"],
        state,
        f"{node['busy']}/{node['slots']}",
        node["load"],
        f"{_size(node['memory_free_mb'])} of {_size(node['memory_mb'])}",
        _size(node["disk_free_mb"]),
        ", ".join(f"{count} × {name}" for name, count in Counter(node["gpus"]).items()),
    ]


def _gpu_row(gpu: Gpu) -> list[Any]:
    users: Counter[str] = Counter()
    for process in gpu["processes"] or ():
        user = process["user"] or f"process {process['pid']}"
        users[user + (" (display)" if process["is_graphics"] else "")] += process["memory_mb"] or 0
    owners = ", ".join(f"{user} {_size(used)}" if used else user for user, used in users.most_common())
    return [
        gpu["id"],
        gpu["name"] + (f" of GPU {gpu['parent']}" if gpu["parent"] else ""),
        f"{_size(gpu['used_mb'])} of {_size(gpu['memory_mb'])}",
        "?" if gpu["use_percent"] is None else f"{gpu['use_percent']}%",
        "?" if gpu["processes"] is None else owners,
    ]
