"""Tasks about nodes: init and status."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .console import say, say_failures
from .runs import run_row
from .task import INVENTORY, JSON, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags


@task(
    Flag("from", "An OpenMPI or DeepSpeed hostfile, a GNU parallel login file, or an Ansible INI file."), JSON
)
def init(flags: Flags) -> int:
    """Write a hosts.yaml and a sweep.yaml to start from. Overwrites nothing."""
    from dataclasses import asdict

    from ..api.cluster import Cluster

    files = Cluster.init(hostfile=flags.get("from"), on_message=say)
    lines = [f"Wrote {name}" for name in files.written] + [f"Kept your {name}" for name in files.kept]
    flags.answer(asdict(files), "\n".join([*lines, "Next: scatter --configs sweep.yaml"]))
    return 0


@task(
    INVENTORY,
    NODES,
    Flag("run", "Show only this run."),
    Flag("top", "Also show what is loading each node.", bool),
    JSON,
)
def status(flags: Flags) -> int:
    """Show each node's load and free room, and how far the runs are."""
    from dataclasses import asdict

    from ..reports.nodes import node_tables
    from ..reports.tables import run_table

    found = flags.cluster.status(flags.get("run"), top=bool(flags.get("top")), progress=True)
    nodes, runs = [asdict(node) for node in found.nodes], [run_row(run) for run in found.runs]
    tables = [*node_tables(nodes), run_table(runs) if runs else ""]
    flags.answer({"nodes": nodes, "runs": runs}, "\n\n".join(filter(None, tables)))
    errors = {node.alias: node.error for node in found.nodes if node.error}
    say_failures(errors)
    return 1 if errors else 0
