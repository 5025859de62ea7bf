"""Tasks that run sweeps: scatter, watch and resume."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .task import INVENTORY, JSON, NEW_RUN, NO_SYNC, NODES, RUN, Flag, task

if TYPE_CHECKING:
    from .flags import Flags

_DETACH = Flag("detach", "Return once the cells run. Attach again with watch.", bool, also=("launch",))
_ENGINE = (
    Flag("engine", "What runs the cells: ssh (the default), slurm or dask."),
    Flag("scheduler", "Dask: the address of an existing cluster. Without it, one is started on the nodes."),
    Flag("login", "Slurm: the node of hosts.yaml to submit from. Default: slurm.login, else this machine."),
)


@task(
    Flag("configs", "The sweep files, as in --configs a.yaml b.yaml.", list),
    Flag("plan", "Print each node's share and write the assignment. Contacts no node.", bool),
    _DETACH,
    *_ENGINE,
    INVENTORY,
    NODES,
    NEW_RUN,
    NO_SYNC,
    JSON,
)
def scatter(flags: Flags) -> int:
    """Run the cells of sweep files on the nodes, and collect one table of results."""
    from ..runs.folder import RunFolder
    from ..sweep.rounds import Round
    from ..sweep.store import Store
    from .sweep_steps import attend_and_report, choose_engine, report_plan

    engine = choose_engine(flags, {})
    configs = flags.required("configs").items()
    round = Round.read(
        engine, configs, no_sync="no-sync" in flags or "plan" in flags, detach="detach" in flags
    )
    paths = [file.path for file in round.files]
    run = RunFolder.create(
        flags.inventory.project, flags.get("run"), "sweep", configs=paths, engine=engine.settings
    )
    with run.controlled(patience=5):
        store = Store(run)
        round.begin(store)
        if "plan" in flags:
            return report_plan(flags, store, engine)
        return attend_and_report(flags, store, engine, round.sync, owns=True)


@task(INVENTORY, RUN, JSON)
def watch(flags: Flags) -> int:
    """Attach to a sweep again: progress, rebalancing and collection. Ctrl-C ends only the watching."""
    from ..sweep.engines.base import make_engine
    from ..sweep.store import Store
    from .console import say
    from .sweep_steps import attend_and_report, begin_again, sweep_run

    run = sweep_run(flags, resuming=False)
    with run.controlled(patience=1):
        store = Store(run)
        if not store.round:  # its controller was killed before it had a plan
            round = begin_again(flags, store)
            return attend_and_report(flags, store, round.engine, round.sync, owns=False)
        return attend_and_report(
            flags, store, make_engine(flags.inventory, store.header["engine"], say), None, owns=False
        )


@task(
    Flag("configs", "Other sweep files than the run's own.", list),
    _DETACH,
    *_ENGINE,
    INVENTORY,
    NODES,
    RUN,
    NO_SYNC,
    JSON,
)
def resume(flags: Flags) -> int:
    """Run every cell of a sweep that is not yet ok, with today's files, code and nodes."""
    from ..sweep.store import Store
    from .sweep_steps import attend_and_report, begin_again, sweep_run

    run = sweep_run(flags, resuming=True)
    with run.controlled(patience=1):
        store = Store(run)
        round = begin_again(flags, store)
        run.make_latest()
        return attend_and_report(flags, store, round.engine, round.sync, owns=True)
