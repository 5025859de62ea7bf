"""Carries out the search for bad nodes with real trials, and leaves a summary however it ends."""

from __future__ import annotations

import contextlib
import functools
import threading
import time

from ..debug import start_thread
from ..errors import FleetError, InputError, Say
from ..inventory.names import fold_names
from .evidence import Subset
from .options import Options
from .output import OutputFolder
from .search import Search
from .summary import Summary, trial_line
from .trial import Engine, Trial

INTERRUPTED = "it was interrupted"


class BisectRunner:
    def __init__(self, options: Options, say: Say) -> None:
        self.folder = OutputFolder(options.output_dir, say)
        self._options = options
        self._say = say
        self._trials: list[Trial] = []
        self._faults: list[Exception] = []
        self._stopping = False
        self._busy = 0
        self._changed = threading.Condition()

    def run(self, engine: Engine) -> Summary:
        options, started, stopped_by = self._options, time.time(), None
        search = Search(
            engine.nodes, lambda subsets: self._run_all(engine, subsets), options.repeats, options.concurrency
        )
        with contextlib.closing(engine):
            try:
                finding = search.run()
            except KeyboardInterrupt:
                finding, stopped_by = search.so_far(), INTERRUPTED
                self._say("Ending the trials that run…")
                with contextlib.suppress(KeyboardInterrupt):  # the nodes finish this without us
                    self._stop(engine)
                    self._wait()
            except FleetError as error:
                if not self.folder.begun:
                    raise InputError(str(error)) from None
                finding, stopped_by = search.so_far(), str(error)
            summary = Summary(
                engine.nodes, started, self._trials, finding, options.checks_network, stopped_by
            )
            self.folder.finish(summary.text(), summary.as_json())
        return summary

    def _run_all(self, engine: Engine, subsets: list[Subset]) -> list[bool]:
        first = len(self._trials)
        for subset in subsets:
            with self._changed:
                self._changed.wait_for(lambda: self._busy < self._options.concurrency)
                if self._stopping:
                    break
                trial = Trial(len(self._trials), subset)
                self._say(f"[{trial.index:03}] N={len(subset):2} …     nodes={fold_names(subset)}")
                self._trials.append(trial)
                start_thread(functools.partial(self._run_one, engine, trial))
                self._busy += 1
        self._wait()
        if self._faults:
            raise self._faults[0]
        trials = self._trials[first:]
        if stopped := [trial for trial in trials if trial.status == "interrupted"]:
            raise FleetError(f"{stopped[0].name}: {stopped[0].reason}")
        return [trial.status == "pass" for trial in trials]

    def _run_one(self, engine: Engine, trial: Trial) -> None:
        started = time.monotonic()
        try:
            with self.folder.log(trial) as log:
                engine.run(trial, log)
                trial.wall_s = time.monotonic() - started - trial.queued_s
                log("", f"RESULT: {trial.status.upper()}" + (f": {trial.reason}" if trial.reason else ""))
            self._say(trial_line(trial))
        except Exception as fault:
            self._faults.append(fault)
            self._stop(engine)
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def _stop(self, engine: Engine) -> None:
        self._stopping = True
        engine.interrupt()

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._busy <= 0)
