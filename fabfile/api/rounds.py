"""The steps that `scatter`, `watch` and `resume` share: take the run's lock, begin a round, and drive it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ..config.value import Value
from ..deploy.sync import Sync
from ..errors import InputError
from ..reports.text import plural
from ..runs.folder import RunFolder
from ..sweep.control import Show, attend
from ..sweep.engines.base import ENGINES, Engine, make_engine
from ..sweep.rounds import Round
from ..sweep.store import Store
from .background import Background
from .base import Scope
from .options import Options
from .progress import progress_display
from .run import Interrupted, RunStatus, state_of

if TYPE_CHECKING:
    from .run import Run

_ONLY_FOR = {"scheduler": "dask", "login": "slurm", "plan": "ssh"}


@dataclass
class Begun:
    """A round, for as long as this process holds its run's lock."""

    store: Store
    engine: Engine
    sync: Sync | None
    lock: contextlib.ExitStack


@contextlib.contextmanager
def first_round(scope: Scope, configs: Any, options: Options) -> Iterator[Begun]:
    engine = _choose_engine(scope, options, {})
    given = Options("scatter", configs=configs).required("configs").items()
    round = Round.read(engine, given, no_sync="no-sync" in options, detach="detach" in options)
    paths = [file.path for file in round.files]
    folder = RunFolder.create(
        scope.inventory.project,
        options.get("run"),
        "sweep",
        configs=paths,
        engine=engine.settings,
        **_mappings(round),
    )
    with contextlib.ExitStack() as lock:
        lock.enter_context(folder.controlled(5))
        store = Store(folder)
        round.begin(store)
        yield Begun(store, engine, round.sync, lock)


@contextlib.contextmanager
def later_round(scope: Scope, folder: RunFolder, options: Options | None) -> Iterator[Begun]:
    """A new round with these `options`. Without any it is the round that is under way."""
    with contextlib.ExitStack() as lock:
        lock.enter_context(folder.controlled(1))
        store = Store(folder)
        if options is None and store.round:
            yield Begun(store, make_engine(scope.inventory, store.header["engine"], scope.say), None, lock)
        else:  # a controller that was killed before it had a plan leaves no round to go on with
            round = _begin_again(scope, store, Options("watch") if options is None else options)
            yield Begun(store, round.engine, round.sync, lock)


def _begin_again(scope: Scope, store: Store, options: Options) -> Round:
    run = store.run
    earlier = store.header["engine"] if store.round else run.info["engine"]
    engine = _choose_engine(scope, options, earlier)
    if engine.settings["name"] != earlier["name"] and not run.finished:
        raise InputError(
            f"{run.name} may still be running on {earlier['name']}. Stop it before changing engines."
        )
    mappings, root = run.info.get("mappings", {}), scope.inventory.project.root
    stored = [
        Value.of(mappings[path], path) if path in mappings else Value(str(root / path), run.name)
        for path in run.info["configs"]
    ]
    configs = options.read("configs", Value.items, stored)
    round = Round.read(engine, configs, no_sync="no-sync" in options, detach="detach" in options)
    round.begin(store)
    if given := _mappings(round):
        run.update(**given)
    return round


def _mappings(round: Round) -> dict[str, Any]:
    """Sweeps that have no file are kept in run.json, so that `resume` can read them again."""
    given = {file.path: file.given for file in round.files if file.given is not None}
    return {"mappings": given} if given else {}


def _choose_engine(scope: Scope, options: Options, earlier: dict[str, Any]) -> Engine:
    """From the options, on top of the settings that the run had `earlier`."""
    implied = next(
        (_ONLY_FOR[key] for key in ("scheduler", "login") if key in options), earlier.get("name", "ssh")
    )
    name = options.read("engine", lambda value: value.choice(ENGINES), implied)
    for key, engine in _ONLY_FOR.items():
        if key in options and engine != name:
            raise InputError(f"--{key} is for --engine {engine}, not {name}")
    settings = dict(earlier) if name == earlier.get("name") else {"name": name}
    settings |= {key: options[key].text() for key in ("scheduler", "login") if key in options}
    if scope.names_nodes or not settings.get("strangers"):
        settings |= scope.choice
    settings["exclude"] = scope.choice.get("exclude")
    return make_engine(scope.inventory, settings, scope.say)


def start(run: Run, begun: Begun, *, wait: bool, progress: bool | None) -> None:
    """Drives a new round until the nodes have their cells or, with `wait`, to its end."""
    if not wait and begun.engine.settings["name"] == "dask":  # Dask drops the tasks of a client that leaves
        lock = begun.lock.pop_all()

        def work(show: Show) -> RunStatus:
            with lock:
                return drive(run, begun, show, detach=False, owns=False)

        Background.start(run, work).wait_until_started()
        return
    with progress_display(progress if wait else bool(progress)) as show:
        drive(run, begun, show, detach=not wait, owns=True)


def drive(run: Run, begun: Begun, show: Show, *, detach: bool, owns: bool) -> RunStatus:
    """Ctrl-C stops the cells if this controller `owns` them, and is raised again as `Interrupted`."""
    store, engine = begun.store, begun.engine
    engine.say(f"{run.name}: {plural(len(store.open_cells()), 'cell')} to run")
    ending = attend(store, engine, begun.sync, show, detach=detach, owns=owns)
    counts = ending.counts
    status = RunStatus(
        run.name, "sweep", state_of(store.run, counts), **asdict(counts), node_errors=ending.failures
    )
    left_running = ending.interrupted or (detach and engine.took_all)
    run._last_drive = status, bool(counts.queued) and not store.is_stopped and left_running
    run._driven = store
    if store.is_stopped:
        for alias, failure in ending.failures.items():
            engine.say(f"{alias}: its cells may still run, since {failure} Try stop again later.")
    if ending.interrupted:
        raise Interrupted(run)
    return status
