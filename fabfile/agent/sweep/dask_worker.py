"""What a sweep does inside a Dask worker: unpack the code, run each cell as a batch, and hand over the results.

`worker` is Dask's own object. `key` names one controller's use of the cluster.
"""

from __future__ import annotations

import json
import os
import queue
import select
import subprocess
import sys
import threading
from typing import Any

from ...common.files import read_chunks, remove_tree
from ...common.wire import Wire
from ...protocol.sweep.dask_worker import NODE_VARIABLE
from ..deploy.snapshot import complete, unpack_into
from ..programs import program
from ..reservations import Reservations
from .batch import write_batch
from .delivery import send_attempts, send_outputs
from .journal import FILE_NAME, attempt_path
from .status import attempt_events

LIVE_LOG_BYTES = 2**13
_MOST_A_PULL = 2**22


class _Site:
    def __init__(self, worker: Any, key: str, archive: bytes, outputs: list[str]) -> None:
        self.own_node: dict[str, Any] = json.loads(os.environ.get(NODE_VARIABLE, "{}"))
        self.folder = os.path.join(worker.local_directory, key)
        self.code = os.path.join(self.folder, f"code-{os.urandom(4).hex()}")
        unpack_into(self.code, iter([archive]))
        complete(self.code, outputs, self.own_node.get("workdir"), set())
        self.running: set[str] = set()
        self.outputs: dict[str, str] = {}
        self.outbox: queue.Queue[bytes | BaseException] = queue.Queue()


_sites: dict[tuple[str, str], _Site] = {}
_unpacking = threading.Lock()


def run_cell(worker: Any, key: str, task: str, bundle: dict[str, Any], ticket: str) -> tuple[str, str, str]:
    """Returns this worker's address and name, and the folder to ask it for."""
    with _unpacking:
        if (worker.address, key) not in _sites:
            _sites[worker.address, key] = _Site(worker, key, bundle["archive"], bundle["outputs"])
    site = _sites[worker.address, key]
    name = str(worker.name).rpartition("://")[2]
    folder = os.path.join(site.folder, "tasks", os.urandom(8).hex())
    size = {"slots": worker.state.nthreads, "gpus": site.own_node.get("gpus", [])}
    settings = {**bundle["settings"], **size, "code": site.code, "values": {"python": sys.executable}}
    write_batch(folder, settings, [json.loads(ticket)])
    # On our own nodes the usual ledger is used, so that other runs there share the slots.
    ledger = "" if site.own_node else site.folder
    argv = program("sweep.batch", folder, name, ledger)
    site.running.add(folder)
    try:
        with subprocess.Popen(
            argv, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        ) as pool:
            assert pool.stdin and pool.stderr
            # Dask cannot interrupt a task, but it marks one that its client has dropped.
            while getattr(worker.state.tasks.get(task), "state", None) in ("executing", "resumed"):
                if select.select([pool.stderr], [], [], 0.2)[0]:  # it has ended, or is about to
                    break
            pool.stdin.close()
            complaint = pool.stderr.read().decode(errors="replace").strip()
    finally:
        site.running.discard(folder)
    if pool.returncode:
        Reservations(name, ledger).reap()
        raise RuntimeError(f"the runner on {name} ended with status {pool.returncode}. {complaint[-300:]}")
    return worker.address, name, folder


def begin_delivery(worker: Any, key: str, folders: list[str]) -> bool:
    """A thread fills a short queue, so that files of any size pass without filling memory."""
    site = _sites.get((worker.address, key))
    if site is None or not all(map(os.path.isdir, folders)):
        return False
    outbox = site.outbox = queue.Queue(maxsize=32)

    def send() -> None:
        try:
            wire = Wire(bytes, lambda data: outbox.put(data, timeout=600))
            send_outputs(wire, site.folder, site.outputs)
            for folder in folders:
                with open(os.path.join(folder, FILE_NAME), "rb") as file:
                    send_attempts(wire, None, folder, file.fileno(), 0, os.fstat(file.fileno()).st_size)
                remove_tree(folder)
            wire.send(None)
        except queue.Full:  # the controller has gone
            pass
        except Exception as error:
            outbox.put(error, timeout=600)

    threading.Thread(target=send, daemon=True).start()
    return True


def pull(worker: Any, key: str) -> bytes:
    """It runs on the worker's event loop, so it waits only briefly, and may return nothing."""
    outbox, data = _sites[worker.address, key].outbox, b""
    try:
        while len(data) < _MOST_A_PULL:
            chunk = outbox.get(block=not data, timeout=0.2)
            if isinstance(chunk, BaseException):
                raise chunk
            data += chunk
    except queue.Empty:
        pass
    return data


def peek(worker: Any, key: str) -> dict[str, list[Any]]:
    """By running attempt: its cell, its log's size, and the end of that log."""
    site, found = _sites.get((worker.address, key)), {}
    for folder in list(site.running) if site else ():
        try:
            events = [event for event, _ in attempt_events(folder, 0)]
            if events and events[-1][0] == "start":
                log = attempt_path(folder, events[-1][2]) + ".log"
                size = os.path.getsize(log) if os.path.exists(log) else 0
                start = max(0, size - LIVE_LOG_BYTES)
                tail = next(read_chunks(log, start), b"")[: size - start] if size else b""
                found[events[-1][2]] = [events[-1][1], size, tail.decode("latin-1")]
        except FileNotFoundError:  # it has just been handed over
            continue
    return found


def leave(worker: Any, key: str) -> bool:
    """Removes our files once no cell runs. Says whether it has."""
    site = _sites.get((worker.address, key))
    if site and site.running:
        return False
    if site:
        remove_tree(_sites.pop((worker.address, key)).folder)
    return True
