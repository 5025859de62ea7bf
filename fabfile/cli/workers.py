"""Tasks: launch-workers and bench."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .task import INVENTORY, JSON, NEW_RUN, NO_SYNC, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags


@task(
    Flag(
        "cmd", "A command for sh, with {id}, {connect}, {K}, {node} and {python}. Or give its words after --."
    ),
    Flag("count", "How many workers. They fill the nodes in order. Default: as many as fit."),
    Flag("per-node", "How many workers fit on a node. Default: its slots."),
    Flag("connect", "HOST:PORT, for the command's {connect}."),
    Flag("attach", "Stay, show the workers' output, and end them on Ctrl-C. Use it for macOS nodes.", bool),
    Flag("timeout", "With --attach: end the workers after this long, as in 30s or 2h."),
    INVENTORY,
    NODES,
    NEW_RUN,
    NO_SYNC,
    JSON,
    takes_words=True,
)
def launch_workers(flags: Flags) -> int:
    """Start workers on the nodes, one a slot, and leave them running."""
    import shlex

    from ..bench import workers
    from ..bench.placement import describe
    from ..deploy.sync import Sync, preparing
    from ..reports.text import printable
    from ..transport.sessions import SessionPool
    from .console import say
    from .gang_output import line_printer

    command, inventory = flags.command(workers.PLACEHOLDERS), flags.inventory
    with SessionPool(
        flags.nodes, inventory.ssh, preparing(None if "no-sync" in flags else Sync(inventory, say))
    ) as sessions:
        done = workers.launch_workers(
            sessions, inventory.project, command, flags, say, line_printer("json" in flags)
        )
    run = f"--run {shlex.quote(done.run)}"
    started = f"Started the workers of the run {done.run}: {describe(done.assignment)}\n"
    started += f"Next: status, logs {run}, stop {run}"
    flags.answer(done.as_json(), "" if done.failure or "attach" in flags else printable(started))
    if done.failure:
        say(f"All workers were ended, because {done.failure}")
    return 1 if done.failure else 0


@task(
    Flag("config", "The benchmark file. Default: config under bench: in hosts.yaml."),
    Flag("out", "The file that each repeat adds a line to. Default: results/RUN/benchmarks.jsonl."),
    Flag("only", "Only these designs, counted from 0, as in 0,2 or 1-3."),
    Flag(
        "resume", "Skip the repeats that are in --out already. Without --out: the latest benchmark's.", bool
    ),
    Flag("field", "The numeric field to sum up in the table, as in timing.total. Default: launch_wall_s."),
    Flag("verbose", "Show the output of the coordinator and the workers.", bool),
    INVENTORY,
    NODES,
    NEW_RUN,
    NO_SYNC,
    JSON,
    aliases=("benchmark",),
)
def bench(flags: Flags) -> int:
    """Time a coordinator and its K workers, for each design of a benchmark file."""
    import os

    from ..bench.rows import failed_path
    from ..bench.series import Series
    from ..bench.summary import WALL, by_design, field_name
    from ..config.value import Value
    from ..errors import suggest
    from ..reports.bench import summary_table
    from ..reports.text import plural, table
    from .console import say
    from .gang_output import line_printer

    field = field_name(flags.read("field", Value.text, WALL))
    on_line = line_printer(True) if "verbose" in flags else None
    series = Series(flags.inventory, flags.nodes, flags, say, on_line)
    series.run_all()
    groups = by_design(series.rows)
    document = {"run": series.run.name, "out": str(series.out), "field": field, "ok": len(series.rows)}
    details = {
        "designs": [g.as_json(field) for g in groups],
        "failed": series.failed,
        "skipped": series.skipped,
    }
    flags.answer(document | details, "\n" + table(*summary_table(groups, field)) if groups else "")
    if groups and not any(group.values(field) for group in groups):
        say(f"No result has a number '{field}'. {suggest(field, groups[0].numbers[0])}")
    if series.rows:
        say(f"\n{plural(len(series.rows), 'row')} in {os.path.relpath(series.out)}. Plot them with: report")
    if series.failed:
        say(f"{plural(len(series.failed), 'repeat')} failed: see {os.path.relpath(failed_path(series.out))}")
    if series.skipped:
        say(f"{plural(len(series.skipped), 'design')} skipped")
    return 1 if series.failed or series.skipped else 0
