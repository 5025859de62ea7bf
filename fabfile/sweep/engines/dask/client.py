"""Feeds a sweep's cells to a Dask cluster, and fetches what they leave on its workers."""

import contextlib
import json
import os
import queue
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ....common.files import remove_file, write_json
from ....common.wire import Wire
from ....errors import FleetError, Say
from ....protocol.sweep.journal import MOST_LOSSES
from ....transport.agent_client import agent_files
from ...collector import Collector
from ...outputs import Outputs
from ...store import Store
from ..base import Progress, Tick

LIVE_FILE = "live.json"
"""While a controller is attached: what agent/sweep/dask_worker.py's `peek` last found, for `status` and `logs`."""
_MOST_IN_FLIGHT = 4000
_LEAVE_SECONDS = 30

Placement = Callable[[int], dict[str, Any] | None]
"""A cell's restrictions, as `submit` takes them, or None if no worker is left that it fits."""


def _worker_functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Nested, so that they travel whole to workers that have no fabfleet."""

    def cell(key: str, bundle: dict[str, Any], ticket: str) -> Any:
        import importlib
        import pathlib
        import shutil
        import sys
        import tempfile

        import distributed

        worker, package = distributed.get_worker(), bundle["package"]
        home = pathlib.Path(worker.local_directory, package)
        if not home.is_dir():
            draft = pathlib.Path(tempfile.mkdtemp(dir=home.parent), package)
            draft.mkdir()
            for name, source in bundle["files"].items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_text(source, encoding="utf-8")
            try:
                draft.parent.rename(home)
            except OSError:  # another thread was quicker
                shutil.rmtree(draft.parent)
        if str(home) not in sys.path:
            sys.path.append(str(home))
        module = importlib.import_module(f"{package}.agent.sweep.dask_worker")
        return module.run_cell(worker, key, worker.get_current_task(), bundle, ticket)

    def call(package: str, function: str, *arguments: Any, dask_worker: Any) -> Any:
        import sys

        found = getattr(sys.modules.get(f"{package}.agent.sweep.dask_worker"), function, None)
        return found(dask_worker, *arguments) if found else None

    return cell, call


class Feeder:
    def __init__(
        self, client: Any, store: Store, env: dict[str, str], placement: Placement, say: Say
    ) -> None:
        self._client, self._store, self._placement, self._say = client, store, placement, say
        self._outputs = Outputs(store.run, say)
        self._cell, self._call = _worker_functions()
        digest, files = agent_files()
        self._package = f"fabfleet_agent_{digest}"
        self._key = f"fabfleet-{os.urandom(6).hex()}"
        settings = {"round": store.round, "configs": store.header["recipes"], "env": env}
        bundle = {
            "package": self._package,
            "files": files,
            "settings": settings,
            "outputs": store.header["outputs"],
        }
        # A task, unlike scattered data, is made again if the workers that hold it die.
        arguments = json.dumps(bundle), store.code_archive.read_bytes()
        self._bundle = client.submit(
            lambda text, archive: json.loads(text) | {"archive": archive}, *arguments, key=f"code-{self._key}"
        )
        self._waiting = sorted(store.open_cells(), key=lambda number: (store.cells[number].cost, -number))
        self._in_flight: dict[Any, int] = {}
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._setbacks: Counter[int] = Counter()

    def run(self, tick: Tick) -> None:
        store, live = self._store, str(self._store.run.state / LIVE_FILE)
        began, total, peek_at, running = time.monotonic(), len(self._waiting), 0.0, 0
        try:
            self._spread_code(tick)
            while not store.is_stopped:
                self._submit()
                if not self._in_flight:
                    return
                self._take_finished()
                if time.monotonic() >= peek_at:
                    peek_at = time.monotonic() + 1
                    attempts = {
                        k: v for found in self._ask("peek").values() if found for k, v in found.items()
                    }
                    write_json(live, attempts)
                    running = len(attempts)
                    self._drop_misfits()
                left = len(self._waiting) + len(self._in_flight)
                tick(
                    Progress(
                        running, (time.monotonic() - began) * left / (total - left) if left < total else None
                    )
                )
        finally:
            remove_file(live)
            self._leave()

    def _spread_code(self, tick: Tick) -> None:
        """Dask puts a task where its input is, so the first and costliest would all wait on one worker."""
        while not self._bundle.done() and not self._store.is_stopped:
            self._require_scheduler()
            tick(Progress(0))
            time.sleep(0.02)
        if self._bundle.status == "finished":
            with contextlib.suppress(OSError, ValueError):  # a worker that missed it fetches it later
                self._client.replicate([self._bundle])

    def _require_scheduler(self) -> None:
        if self._client.status != "running":
            raise FleetError(
                "the connection to Dask's scheduler was lost. What was collected is kept; use resume."
            )

    def _submit(self) -> None:
        while self._waiting and len(self._in_flight) < _MOST_IN_FLIGHT:
            number = self._waiting.pop()
            if (restrictions := self._placement(number)) is None:
                continue
            arguments = self._key, self._bundle, json.dumps(self._store.ticket(number))
            key, cost = f"cell-{os.urandom(16).hex()}", self._store.cells[number].cost
            future = self._client.submit(self._cell, *arguments, key=key, priority=cost, **restrictions)
            self._in_flight[future] = number
            future.add_done_callback(self._finished.put)

    def _drop_misfits(self) -> None:
        for future in [
            future for future, number in self._in_flight.items() if self._placement(number) is None
        ]:
            del self._in_flight[future]
            future.cancel()

    def _take_finished(self) -> None:
        futures: list[Any] = []
        with contextlib.suppress(queue.Empty):
            while True:
                futures.append(self._finished.get(block=not futures, timeout=0.2))
        self._require_scheduler()
        by_worker: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for future in futures:
            if (number := self._in_flight.pop(future, None)) is None:
                continue
            try:
                address, name, folder = future.result(timeout=5)
                by_worker[address, name][folder] = number
            except Exception as error:  # Dask gave up on it, or its worker died with the answer
                self._try_again(number, str(error).partition("\n")[0] or type(error).__name__)
            future.release()
        for (address, name), folders in by_worker.items():
            self._fetch(address, name, list(folders))
            for number in filter(self._store.is_open, folders.values()):
                self._try_again(number, f"{name} was lost before it handed the result over")

    def _try_again(self, number: int, why: str) -> None:
        self._setbacks[number] += 1
        if self._setbacks[number] <= MOST_LOSSES:
            self._waiting.append(number)
        else:
            self._say(f"{self._store.cells[number].name} is left for resume: {why}")

    def _fetch(self, address: str, name: str, folders: list[str]) -> None:
        def read() -> bytes:
            while (data := self._ask("pull", only=address).get(address)) == b"":
                pass
            return data or b""

        if self._ask("begin_delivery", folders, only=address).get(address):
            wire = Wire(read, lambda _: None)
            collector = Collector(self._store, self._outputs, name, wire.receive)
            with contextlib.suppress(EOFError):
                while frame := wire.receive():
                    collector(frame)

    def _ask(self, function: str, *arguments: Any, only: str | None = None) -> dict[str, Any]:
        """The answers of the workers that give one."""
        try:
            asked = self._package, function, self._key, *arguments
            return dict(
                self._client.run(self._call, *asked, workers=[only] if only else None, on_error="ignore")
            )
        except (OSError, KeyError):
            return {}

    def _leave(self) -> None:
        """Ends what still runs, and returns once the workers are rid of it."""
        if self._client.status != "running":
            return
        self._client.cancel(list(self._in_flight))
        deadline = time.monotonic() + _LEAVE_SECONDS
        while False in self._ask("leave").values() and time.monotonic() < deadline:
            time.sleep(0.1)
