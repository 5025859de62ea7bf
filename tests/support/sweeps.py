"""Sweeps whose cells leave a trace outside the run, so that tests need not take the run's word."""

import contextlib
import json
import os
from collections import Counter

from . import processes
from .waiting import wait_until


class Trace:
    """Each attempt appends `start` and `end` lines to one file. A gated one waits for a file to appear."""

    def __init__(self, fleet):
        self.fleet = fleet
        self.folder = fleet.folder / "trace"
        self.folder.mkdir(exist_ok=True)
        self.file = self.folder / "events"
        self.file.touch()

    def sweep(self, cells, work="", name="sweep.yaml", **keys):
        """`cells` is a count, for the parameter `i`, or a list of rows. The result is {"square": i²}."""
        command = (
            f"i={{i}}; echo start {{node}} $i >> '{self.file}'\n{work}\n"
            f"echo end {{node}} $i >> '{self.file}'; echo '{{\"square\":' $((i * i)) '}}'"
        )
        shape = {"grid": {"i": {"range": cells}}} if isinstance(cells, int) else {"cells": cells}
        self.fleet.write(name, {"command": command, "name": "c{i}", **shape, **keys})
        return name

    def uneven_sweep(self, cells):
        """The node `slow` takes as long for one cell as the node `fast` for all others, however busy the machine is."""
        begun = self.gate("slow-has-begun")
        others = f"until [ $(grep -c ^end '{self.file}') -ge {cells - 1} ]; do sleep 0.1; done"
        slow = f"touch '{self.folder}/slow-has-begun'; {others}"
        return self.sweep(cells, f"if [ {{node}} = slow ]; then {slow}; else {begun}; sleep 0.1; fi", cost=1)

    def gate(self, name="gate"):
        return f"until [ -e '{self.folder}'/{name} ]; do sleep 0.2; done"

    def noting_pid(self, work):
        return f"echo $$ > '{self.folder}'/pid-$i; {work}"

    def alive(self, count):
        """The cells whose shells are alive, once `count` cells have noted their pids."""

        def noted():
            texts = {int(path.name[4:]): path.read_text() for path in self.folder.glob("pid-*")}
            return texts if len(texts) >= count and all(texts.values()) else None

        return {i for i, pid in wait_until(noted).items() if processes.is_alive(int(pid))}

    def open(self, name="gate"):
        (self.folder / name).touch()

    def events(self, kind):
        lines = (line.split() for line in self.file.read_text().splitlines())
        return [(node, int(i)) for what, node, i in lines if what == kind]

    def starts(self):
        return Counter(i for _, i in self.events("start"))

    def wait_for(self, kind, count, node=None):
        def reached():
            return sum(node in (None, where) for where, _ in self.events(kind)) >= count

        wait_until(
            reached, lambda: f"{count} × {kind} on {node or 'any node'} in:\n{self.file.read_text()[-500:]}"
        )

    def most_at_once(self):
        running, most = Counter(), Counter()
        for line in self.file.read_text().splitlines():
            what, node, _ = line.split()
            running[node] += 1 if what == "start" else -1
            most[node] = max(most[node], running[node])
        return dict(most)

    def assert_complete(self, count, run="latest"):
        """One good row a cell, in order, with the right result."""
        rows = self.fleet.rows(run)
        assert [(row["params"]["i"], row["status"]) for row in rows] == [(i, "ok") for i in range(count)]
        assert all(row["result"] == {"square": row["params"]["i"] ** 2} for row in rows)
        return rows


def pools(fleet, alias=""):
    """A pool may be started before it is told its run, so only its log shows that it is at work, and for which node."""

    def is_at_work(pid):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{pid}/fd/1").endswith(f"/{alias}/pool.log" if alias else "/pool.log")

    return list(filter(is_at_work, fleet.programs(".pool import")))


def kill_pool(fleet, alias):
    (pid,) = wait_until(lambda: pools(fleet, alias))
    processes.kill([pid])
    wait_until(lambda: not processes.is_alive(pid))


def journal(fleet, alias):
    (path,) = fleet.workdir(alias).glob(f".fabfleet/runs/*/{alias}/journal.jsonl")
    return path


def run_info(fleet, run="latest"):
    return json.loads((fleet.root / "results" / run / "state" / "run.json").read_text())
