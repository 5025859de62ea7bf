"""One repeat: the coordinator, then its workers as soon as it is ready, then its result."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from ..config.placeholders import as_text
from ..gang.failure import Failure, exit_failure
from ..gang.gang import Gang, OnLine
from ..gang.process import Process, Progress
from ..transport.sessions import SessionPool
from .designs import Design
from .placement import Assignment, node_of_each
from .rows import Row, parse_object
from .settings import Benchmark


@dataclass(frozen=True)
class Stage:
    """Where a design runs."""

    coordinator: str
    address: str
    assignment: Assignment

    @property
    def aliases(self) -> list[str]:
        return list(dict.fromkeys([self.coordinator, *(alias for alias, _ in self.assignment)]))


@dataclass(frozen=True)
class Measured:
    result: Row
    wall: float
    lingering: list[Process]
    """Workers that had to be ended."""


def run_repeat(
    sessions: SessionPool,
    benchmark: Benchmark,
    design: Design,
    repeat: int,
    stage: Stage,
    port: int,
    on_line: OnLine,
) -> Measured | Failure:
    coordinator, workers = _processes(benchmark, design, repeat, stage, port)
    result, launched = None, 0.0
    # No grace worth the name: what is ended here has no result to save, and the next repeat is waiting.
    with Gang(sessions, stage.aliases, on_line=on_line, timeout=benchmark.timeout, grace=1) as gang:
        gang.start([coordinator])
        if gang.wait_ready():
            launched = time.monotonic()
            gang.start(workers)
        if gang.wait([coordinator]):
            last_line = gang.progress[coordinator].last_stdout
            if (result := parse_object(last_line)) is not None:
                gang.wait(workers, patience=benchmark.linger)
    if gang.failure:
        return _explained(gang.failure, gang.progress.get(coordinator), port)
    if result is None:
        return exit_failure(gang.progress[coordinator], "printed no JSON object as its last line of stdout")
    wall = max(0, *(each.exited_at - launched for each in gang.progress.values()))
    return Measured(result, wall, [each for each in workers if gang.progress[each].exit_code is None])


def _processes(
    benchmark: Benchmark, design: Design, repeat: int, stage: Stage, port: int
) -> tuple[Process, list[Process]]:
    host = f"[{stage.address}]" if ":" in stage.address else stage.address
    built_in: dict[str, Any] = {
        "port": port,
        "host": stage.address,
        "connect": f"{host}:{port}",
        "seed": design.seed(repeat),
        "repeat": repeat,
        "design": design.contents,
        "design_index": design.index,
        "nodes": [alias for alias, _ in stage.assignment],
        "repeats": design.repeats,
        "workers_per_node": max(count for _, count in stage.assignment),
    }
    own = {key: value for key, value in design.contents.items() if value is not None} | {
        "label": design.label
    }

    def process(role: str, alias: str, number: int | None, **more: Any) -> Process:
        command = benchmark.coordinator_command if number is None else benchmark.worker_command
        known = built_in | {"id": number} | own
        # {node} and {python} are left to the node, unless the design has keys of those names.
        names = [name for name in command.names if name in known or name not in ("node", "python")]
        values = {name: as_text(known.get(name)) for name in names}
        return Process(alias, role, number, command, values, benchmark.env, cwd=benchmark.cwd, **more)

    workers = [process("worker", alias, at) for at, alias in enumerate(node_of_each(stage.assignment))]
    return process("coordinator", stage.coordinator, None, ready=benchmark.ready or port), workers


def _explained(failure: Failure, coordinator: Progress | None, port: int) -> Failure:
    if failure.kind != "timeout" or coordinator is None:
        return failure
    if coordinator.ready:
        doing = "had not finished"
    elif coordinator.process.ready == port:
        doing = f"never listened on port {port}"
    else:
        doing = "never printed the 'ready' pattern"
    message = f"{failure.message}: the {coordinator.process} {doing}"
    lines = tuple(coordinator.last_lines)
    return Failure("timeout", message, failure.at, coordinator.process.node, coordinator.process, None, lines)
