"""Tasks: launch."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING

from ..reports.text import printable
from .console import say
from .task import INVENTORY, JSON, NO_SYNC, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags


@task(
    Flag("cmd", "A command for sh, with {rank}, {role}, {node} and {python}. Or give its words after --."),
    Flag("config", "A cluster file in Hetu's format. Default: one worker a slot.", also=("c",)),
    Flag("identity", "The SSH key to log in with.", also=("i", "identify")),
    Flag("mpi", "Start the workers through Open MPI's mpirun.", bool),
    Flag("server-cmd", "What the parameter servers run. Default: the workers' command."),
    Flag("scheduler-cmd", "What the scheduler runs. Default: the workers' command."),
    Flag("preset", "hetu: MPI, and the settings and role commands that Hetu needs."),
    Flag("env", "NAME=VALUE, one or several, for every process.", list),
    Flag("max-restarts", "Start the whole job again after a failure, at most this often. Default: 0."),
    Flag("timeout", "End an attempt after this long, as in 30s or 2h."),
    Flag("detach", "Return once the job runs. Then use status, logs and stop.", bool),
    Flag("plan", "Only show which process would run where. Contacts no node.", bool),
    INVENTORY,
    NODES,
    Flag("run", "A name for the run, whose logs are then kept. Default with --detach: a dated one."),
    NO_SYNC,
    JSON,
    takes_words=True,
)
def launch(flags: Flags) -> int:
    """Run a distributed job: torch.distributed, MPI, or workers with parameter servers."""
    from .gang_output import line_printer

    def show_layout(layout: str) -> None:
        print(printable(layout) + "\n", file=sys.stderr if "json" in flags else sys.stdout, flush=True)

    job = flags.cluster.launch(
        on_layout=show_layout, on_output=line_printer("json" in flags), **flags.arguments()
    )
    processes = [vars(process) for process in job.processes]
    if "plan" in flags:
        flags.answer({"processes": processes}, job.layout)
        return 0
    run, failure = job.run and job.run.name, job.failure
    document = {
        "run": run,
        "processes": processes,
        "restarts": job.restarts,
        "failure": failure and failure.as_json(),
    }
    named = f"--run {shlex.quote(run or '')}"
    started = f"Started the run {run}\nNext: status, logs {named}, stop {named}"
    flags.answer(document, started if "detach" in flags and not failure else "")
    if failure:
        say(f"The job was ended, because {failure}")
    return 1 if failure else 0
