"""One repeat: the coordinator, then its workers as soon as it is ready, then its result."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from ..gang.failure import Failure, exit_failure
from ..gang.gang import Gang, OnLine
from ..gang.process import Process, Progress
from ..transport.sessions import SessionPool
from .designs import Design
from .placement import Placement, node_of_each
from .rows import Row, parse_object
from .settings import Benchmark
from .stopping import StopWatcher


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
    placement: Placement,
    port: int,
    on_line: OnLine,
    stop: StopWatcher,
) -> Measured | Failure:
    coordinator, workers = _processes(benchmark, design, repeat, placement, port)
    result, launched = None, 0.0
    # The grace is short, since what is ended here has no result to save and the next repeat is waiting.
    gang = Gang(sessions, placement.aliases, on_line=on_line, timeout=benchmark.timeout, grace=1)
    with stop.interrupting(gang.cancel), gang:
        gang.start([coordinator])
        if gang.wait_ready():
            launched = time.monotonic()
            gang.start(workers)
        if gang.wait([coordinator]):
            last_line = gang.progress[coordinator].last_stdout
            if (result := parse_object(last_line)) is not None:
                gang.wait(workers, timeout=benchmark.linger)
    if gang.failure:
        stop.check()  # A repeat that was stopped is neither good nor failed.
        return _explained(gang.failure, gang.progress.get(coordinator), port)
    if result is None:
        return exit_failure(gang.progress[coordinator], "printed no JSON object as its last line of stdout")
    wall = max(0, *(each.exited_at - launched for each in gang.progress.values()))
    return Measured(result, wall, [each for each in workers if gang.progress[each].exit_code is None])


def check_commands(benchmark: Benchmark, design: Design, aliases: list[str]) -> None:
    """Raises an InputError if a placeholder has no text for this design, with its workers on these nodes."""
    trial = Placement("", "", [(alias, 1) for alias in aliases[: design.workers] or [""]])
    _processes(benchmark, design, 0, trial, benchmark.port)


def _processes(
    benchmark: Benchmark, design: Design, repeat: int, placement: Placement, port: int
) -> tuple[Process, list[Process]]:
    host = f"[{placement.address}]" if ":" in placement.address else placement.address
    built_in: dict[str, Any] = {
        "port": port,
        "host": placement.address,
        "connect": f"{host}:{port}",
        "seed": design.seed(repeat),
        "repeat": repeat,
        "design": design.contents,
        "design_index": design.index,
        "nodes": [alias for alias, _ in placement.assignment],
        "repeats": design.repeats,
        "workers_per_node": max(count for _, count in placement.assignment),
    }
    own = {key: value for key, value in design.contents.items() if value is not None} | {
        "label": design.label
    }

    def process(role: str, alias: str, number: int | None, **more: Any) -> Process:
        command = benchmark.coordinator_command if number is None else benchmark.worker_command
        values = command.values(built_in | {"id": number} | own, str(design))
        return Process(alias, role, number, command, values, benchmark.env, cwd=benchmark.cwd, **more)

    workers = [process("worker", alias, at) for at, alias in enumerate(node_of_each(placement.assignment))]
    return process("coordinator", placement.coordinator, None, ready=benchmark.ready or port), workers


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
