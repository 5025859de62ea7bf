"""Tasks: launch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .task import INVENTORY, JSON, NO_SYNC, NODES, Flag, task

if TYPE_CHECKING:
    from ..training.layout import Member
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
    import shlex
    from dataclasses import asdict

    from ..config.placeholders import literal_command
    from ..deploy.sync import Sync, preparing
    from ..gang.recorded import check_new_run
    from ..reports.training import layout_table
    from ..training.job import Job
    from ..training.layout import seats
    from ..training.recipe import PLACEHOLDERS, read_recipe
    from ..transport.sessions import SessionPool
    from .console import say
    from .gang_output import line_printer

    inventory, members = flags.inventory, _members(flags)
    needs_command = "plan" not in flags or "cmd" in flags
    recipe = read_recipe(flags, flags.command(PLACEHOLDERS) if needs_command else literal_command(["true"]))
    if "plan" in flags:
        plan = seats(members)
        flags.answer({"processes": [asdict(seat) for seat in plan]}, layout_table(members, plan, {}))
        return 0
    check_new_run(inventory.project, flags.get("run"))
    sync = Sync(inventory, say) if inventory.path and "no-sync" not in flags else None
    with SessionPool([member.node for member in members], inventory.ssh, preparing(sync)) as sessions:
        job = Job(sessions, members, recipe, say, line_printer("json" in flags))
        layout = layout_table(job.members, job.seats, job.addresses)
        layout += f"\nMPI uses {job.subnet}\n" if job.subnet else "\n"
        if "json" in flags:
            say(layout)
        else:
            print(layout, flush=True)
        failure = job.carry_out(inventory.project, flags.get("run"))
    run = job.run and job.run.folder.name
    document = {"run": run, "processes": [asdict(seat) for seat in job.seats], "restarts": job.restarts}
    named = f"--run {shlex.quote(run or '')}"
    started = f"Started the run {run}\nNext: status, logs {named}, stop {named}"
    flags.answer(
        document | {"failure": failure and failure.as_json()}, started * (recipe.detach and not failure)
    )
    if failure:
        say(f"The job was ended, because {failure}")
    return 1 if failure else 0


def _members(flags: Flags) -> list[Member]:
    from ..errors import InputError
    from ..training.layout import as_reached, one_worker_a_slot, read_cluster_file

    if "config" not in flags:
        members = one_worker_a_slot(flags.nodes)
    elif flags.names_nodes:
        raise InputError("--config names the nodes itself: leave out --nodes and -H")
    else:
        members = read_cluster_file(flags.inventory, flags["config"])
    return as_reached(members, flags.inventory, flags.get("identity"))
