"""Tasks about nodes: init, status, sync and exec."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .task import INVENTORY, JSON, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags

_RECENT_RUNS = 5
_LEFT_OUT_SHOWN = 12


@task(
    Flag("from", "An OpenMPI or DeepSpeed hostfile, a GNU parallel login file, or an Ansible INI file."), JSON
)
def init(flags: Flags) -> int:
    """Write a hosts.yaml and a sweep.yaml to start from. Overwrites nothing."""
    from pathlib import Path

    from ..inventory.starter import write_starter_files
    from .console import say

    source = flags.optional("from", lambda value: Path(value.text()).expanduser())
    written, kept = write_starter_files(Path.cwd(), source, say)
    lines = [f"Wrote {name}" for name in written] + [f"Kept your {name}" for name in kept]
    flags.answer(
        {"written": written, "kept": kept}, "\n".join([*lines, "Next: scatter --configs sweep.yaml"])
    )
    return 0


@task(INVENTORY, NODES, Flag("run", "Show only this run."), JSON)
def status(flags: Flags) -> int:
    """Show each node's load and free room, and how far the runs are."""
    from ..reports.tables import node_table, run_table
    from ..runs.folder import list_runs
    from ..runs.overview import survey
    from .console import say_failures
    from .handles import describe_run, open_handle

    inventory = flags.inventory
    runs = [flags.existing_run()] if "run" in flags else list_runs(inventory.project)
    handles = [open_handle(run, inventory) for run in runs if not run.finished or run in runs[-_RECENT_RUNS:]]
    nodes = survey(
        inventory, flags.nodes if flags.names_nodes or inventory.nodes or not runs else [], handles
    )
    rows = [describe_run(handle) for handle in handles]
    tables = [node_table(nodes) if nodes else "", run_table(rows) if rows else ""]
    flags.answer({"nodes": nodes, "runs": rows}, "\n\n".join(filter(None, tables)))
    errors = {node["alias"]: node["error"] for node in nodes if node["error"]}
    say_failures(errors)
    return 1 if errors else 0


@task(INVENTORY, NODES, Flag("force", "Run project.setup now, even under a running sweep.", bool), JSON)
def sync(flags: Flags) -> int:
    """Mirror the project to the nodes, and run project.setup where it is due."""
    from dataclasses import asdict

    from ..deploy.sync import Sync, SyncReport
    from ..reports.text import size, table
    from ..transport.group import failures, successes
    from ..transport.sessions import visit_once
    from .console import say, say_failures

    chosen = flags.nodes
    job = Sync(flags.inventory, say, force="force" in flags)
    outcomes = visit_once(chosen, flags.inventory.ssh, job.apply)
    reports, errors = successes(outcomes), failures(outcomes)
    rows = [
        [alias, r.sent, size(r.bytes), r.removed, "ran" if r.setup_ran else ""]
        for alias, r in reports.items()
    ]
    text = table(["node", "files sent", "size", "removed", "setup"], rows) if rows else ""
    nodes = [{"alias": a, "error": errors.get(a)} | asdict(reports.get(a, SyncReport())) for a in outcomes]
    left_out = job.tree.left_out
    flags.answer({"nodes": nodes, "left_out": left_out}, text)
    if left_out:
        more = f" and {len(left_out) - _LEFT_OUT_SHOWN} more" if len(left_out) > _LEFT_OUT_SHOWN else ""
        shown = ", ".join(left_out[:_LEFT_OUT_SHOWN])
        say(f"Left out: {shown}{more}. List any that the nodes need under project.include.")
    say_failures(errors)
    return 1 if errors else 0


@task(
    Flag("cmd", "A command for sh, with {node} and {python}. Or give its words after --."),
    Flag("timeout", "End the command after this long, as in 30s or 5m."),
    INVENTORY,
    NODES,
    JSON,
    name="exec",
    takes_words=True,
)
def execute(flags: Flags) -> int:
    """Run a command on every node, and fold identical output."""
    from ..config.placeholders import NODE_NAMES
    from ..config.value import Value
    from ..inventory.names import fold_names
    from ..reports.text import printable
    from ..transport.execute import group_alike, run_everywhere
    from .console import say_failures

    command = flags.command(NODE_NAMES)
    answers = run_everywhere(flags.inventory, flags.nodes, command, flags.optional("timeout", Value.seconds))
    blocks = [
        f"== {fold_names(aliases)}" + (f" (exit {code})" if code else "") + f" ==\n{output}"
        for (code, output), aliases in group_alike(answers).items()
    ]
    flags.answer({"nodes": answers}, printable("\n".join(block.rstrip("\n") for block in blocks)))
    say_failures({answer["alias"]: answer["error"] for answer in answers if answer["error"]})
    return 0 if all(answer["exit_code"] == 0 for answer in answers) else 1
