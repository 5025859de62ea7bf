"""The steps that scatter, watch and resume share."""

import os
from dataclasses import asdict
from typing import Any

from ..config.value import Value
from ..deploy.sync import Sync
from ..errors import InputError
from ..reports.sweep_summary import plan_table, summary
from ..reports.text import plural
from ..runs.folder import RunFolder
from ..sweep.control import attend
from ..sweep.engines.base import ENGINES, Engine, make_engine
from ..sweep.engines.ssh.capacity import ASSIGNMENT
from ..sweep.engines.ssh.engine import PoolEngine
from ..sweep.rounds import Round, stored_configs
from ..sweep.store import Store
from .console import say
from .flags import Flags
from .progress import ProgressDisplay
from .task import INTERRUPTED

_ONLY_FOR = {"scheduler": "dask", "login": "slurm", "plan": "ssh"}


def choose_engine(flags: Flags, earlier: dict[str, Any]) -> Engine:
    """From the flags, on top of the settings that the run had `earlier`."""
    implied = next(
        (_ONLY_FOR[flag] for flag in ("scheduler", "login") if flag in flags), earlier.get("name", "ssh")
    )
    name = flags.read("engine", lambda value: value.choice(ENGINES), implied)
    for flag, engine in _ONLY_FOR.items():
        if flag in flags and engine != name:
            raise InputError(f"--{flag} is for --engine {engine}, not {name}")
    settings = dict(earlier) if name == earlier.get("name") else {"name": name}
    settings |= {flag: flags[flag].text() for flag in ("scheduler", "login") if flag in flags}
    if flags.names_nodes or not settings.get("strangers"):
        settings |= flags.node_choice
    return make_engine(flags.inventory, settings, say)


def sweep_run(flags: Flags, *, resuming: bool) -> RunFolder:
    run = flags.existing_run(ask=resuming, kinds=["sweep"], stopped_too=resuming)
    if not resuming and run.info.get("state") == "planned":
        raise InputError(f"the run {run.name} is only a plan. Start it with: resume --run {run.name}")
    return run


def begin_again(flags: Flags, store: Store) -> Round:
    earlier = store.header["engine"] if store.round else store.run.info["engine"]
    engine = choose_engine(flags, earlier)
    if engine.settings["name"] != earlier["name"] and not store.run.finished:
        raise InputError(
            f"{store.run.name} may still be running on {earlier['name']}. Stop it before changing engines."
        )
    configs = flags.read("configs", Value.items, stored_configs(store, flags.inventory))
    round = Round.read(engine, configs, no_sync="no-sync" in flags, detach="detach" in flags)
    round.begin(store)
    return round


def report_plan(flags: Flags, store: Store, engine: Engine) -> int:
    assert isinstance(engine, PoolEngine)
    assignment, shares = engine.plan(store)
    total = len(store.cells)
    store.run.update(finished=True, state="planned", counts={"total": total, "queued": total})
    path = os.path.relpath(store.run.path / ASSIGNMENT)
    text = f"{plan_table(shares)}\n\n{plural(total, 'cell')}. The assignment: {path}"
    flags.answer({"run": store.run.name, **assignment, "shares": shares}, text)
    return 0


def attend_and_report(flags: Flags, store: Store, engine: Engine, sync: Sync | None, *, owns: bool) -> int:
    name, detach = store.run.name, "detach" in flags
    say(f"{name}: {plural(len(store.open_cells()), 'cell')} to run")
    with ProgressDisplay() as display:
        ending = attend(store, engine, sync, display, detach=detach, owns=owns)
    counts = ending.counts
    goes_on = (
        bool(counts.queued) and not store.is_stopped and (ending.interrupted or (detach and engine.took_all))
    )
    document = {"run": name, "folder": str(store.run.path), **asdict(counts), "node_errors": ending.failures}
    if goes_on:
        flags.answer(document, f"{name} goes on. Attach again with: watch --run {name}")
    else:
        flags.answer(document, "" if "json" in flags else summary(store, counts))
        if counts.ok < counts.total:
            say(f"To run what is not ok: resume --run {name}")
    if store.is_stopped:
        for alias, failure in ending.failures.items():
            say(f"{alias}: its cells may still run, since {failure} Try stop again later.")
    return INTERRUPTED if ending.interrupted else 0 if goes_on or counts.ok == counts.total else 1
