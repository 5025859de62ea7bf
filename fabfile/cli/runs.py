"""Tasks for runs of any kind: collect, logs, stop, runs, clean and report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .task import INVENTORY, JSON, RUN, Flag, task

if TYPE_CHECKING:
    from ..runs.handle import RunHandle
    from .flags import Flags


def _report(flags: Flags, handle: RunHandle, failures: dict[str, str], done: str = "") -> int:
    from ..reports.tables import tally
    from .console import say_failures
    from .handles import describe_run

    row = describe_run(handle)
    flags.answer(
        row | {"folder": str(handle.run.path), "node_errors": failures},
        ("" if failures else done) + tally(row),
    )
    say_failures(failures)
    return 1 if failures else 0


@task(INVENTORY, RUN, JSON)
def collect(flags: Flags) -> int:
    """Fetch what has finished. Safe at any time, and any number of times."""
    from .handles import open_handle

    handle = open_handle(flags.existing_run(), flags.inventory)
    return _report(flags, handle, handle.collect())


@task(INVENTORY, RUN, JSON)
def stop(flags: Flags) -> int:
    """End a run's processes on every node, and keep what has finished."""
    from .handles import open_handle

    handle = open_handle(flags.existing_run(ask=True), flags.inventory)
    return _report(flags, handle, handle.stop(), "Stopped. ")


@task(
    Flag("cell", "Only this cell or process, and all of its log."),
    Flag("failed", "Only those that failed.", bool),
    Flag("follow", "Go on showing what is written, until the run ends.", bool),
    INVENTORY,
    RUN,
    JSON,
)
def logs(flags: Flags) -> int:
    """Show the logs of a run's cells or processes, finished or running."""
    from ..config.value import Value
    from ..errors import InputError
    from .handles import open_handle
    from .log_output import gather_logs, print_logs

    if "follow" in flags and "json" in flags:
        raise InputError("--follow never ends in one document, so it does not go with --json")
    run = flags.existing_run()
    pieces = open_handle(run, flags.inventory).logs(
        flags.optional("cell", Value.text), "failed" in flags, "follow" in flags
    )
    if "json" in flags:
        flags.answer({"run": run.name, "logs": gather_logs(pieces)}, "")
    else:
        print_logs(pieces, headed="cell" not in flags)
    return 0


@task(INVENTORY, JSON)
def runs(flags: Flags) -> int:
    """List the project's runs, as far as they have been collected. Contacts no node."""
    from ..reports.tables import run_table
    from ..runs.folder import list_runs
    from .handles import describe_run, open_handle

    rows = [describe_run(open_handle(run, flags.inventory)) for run in list_runs(flags.inventory.project)]
    flags.answer({"runs": rows}, run_table(rows) if rows else "There is no run yet.")
    return 0


@task(
    Flag("all", "Every finished run.", bool),
    Flag("force", "Drop even what was not collected.", bool),
    INVENTORY,
    RUN,
    JSON,
)
def clean(flags: Flags) -> int:
    """Free the nodes' disks of a run. Refuses to drop what was not collected."""
    from ..runs.folder import list_runs
    from .console import say_failures
    from .handles import open_handle

    every = "all" in flags and "run" not in flags
    chosen = (
        [run for run in list_runs(flags.inventory.project) if run.finished]
        if every
        else [flags.existing_run()]
    )
    errors = {run.name: open_handle(run, flags.inventory).clean("force" in flags).failures for run in chosen}
    lines = [
        f"{name}: removed from the nodes. Its folder here is kept." for name in errors if not errors[name]
    ]
    flags.answer({"runs": [{"run": name, "node_errors": errors[name]} for name in errors]}, "\n".join(lines))
    for name, failures in errors.items():
        say_failures({alias: f"{name} is kept, since {failure}" for alias, failure in failures.items()})
    return 1 if any(errors.values()) else 0


@task(
    Flag("out", "Where to write the page. Default: report.html in the run's folder."),
    Flag("field", "Benchmarks: the number to plot, as in timing.total_s."),
    Flag("by", "Benchmarks: the design's key to plot it against. Default: K."),
    INVENTORY,
    RUN,
    JSON,
)
def report(flags: Flags) -> int:
    """Write one self-contained HTML page for a sweep or a benchmark."""
    import os

    from ..common.files import replace_file
    from ..config.value import Value
    from ..errors import InputError

    run = flags.existing_run(kinds=["sweep", "bench"])
    if run.kind == "bench":
        from ..reports.bench_report import bench_page

        page = bench_page(run, flags.get("field"), flags.get("by"))
    elif "field" in flags or "by" in flags:
        raise InputError(f"--field and --by are for benchmarks, and {run.name} is a sweep")
    else:
        from ..reports.sweep_report import sweep_page
        from ..sweep.store import Store

        page = sweep_page(Store(run))
    path = os.path.expanduser(flags.read("out", Value.text, str(run.path / "report.html")))
    replace_file(path, [page.encode()])
    flags.answer({"run": run.name, "report": os.path.abspath(path)}, f"Wrote {os.path.relpath(path)}")
    return 0
