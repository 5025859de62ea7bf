"""Copies a job's `{checkpoint}` folders: from rank 0's node to the others, and to this machine.

This machine's copies are in checkpoints/NODE/ in the run's folder. A node's copy lacks the files that the
node was given from rank 0's, since each restart gives them again.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import RefusedError, describe
from ..common.files import read_chunks, safe_name
from ..common.folder_copy import KnownFiles, files_of, finish_swap, receive_folder, send_folder
from ..common.locks import locked
from ..common.wire import Wire
from ..debug import log, start_thread
from ..errors import NodeError, Say, UnreachableError
from ..inventory.inventory import Inventory
from ..protocol.deploy import ReceiveFiles
from ..protocol.launch import (
    BeginCheckpoint,
    FetchCheckpoint,
    FetchCopy,
    GetContents,
    ListCheckpoint,
    ListCopy,
    RestoreCheckpoint,
    SendJobCheckpoint,
    copy_pause,
    present_on_all,
)
from ..protocol.node import EndWhenIdle
from ..runs.folder import RunFolder
from ..transport.agent_client import AgentClient
from ..transport.sessions import SessionPool


def spread_checkpoint(sessions: SessionPool, run: str, source: str, nodes: list[str], scratch: Path) -> None:
    """Copies the checkpoint on `source` to the other nodes, through a file in `scratch`.

    Files that all of them have already are left out.
    """
    targets = [alias for alias in nodes if alias != source]
    if not targets:
        return
    try:
        entries = sessions.on_all(lambda agent: agent.call(ListCheckpoint(run=run)), [source])[source]
        answers = sessions.on_all(
            lambda agent: agent.call(BeginCheckpoint(run=run, entries=entries)), targets
        )
        request = SendJobCheckpoint(run=run, entries=entries, present=present_on_all(list(answers.values())))
        with tempfile.NamedTemporaryFile(dir=scratch) as file:
            spool = Wire(bytes, lambda data: file.writelines([data]))
            sessions.on_all(lambda agent: agent.download(request, spool.send_stream), [source])
            file.flush()
            sessions.on_all(lambda agent: agent.call(ReceiveFiles(), send=_frames(file.name)), targets)
    except (NodeError, OSError) as error:
        raise NodeError(f"rank 0's checkpoint could not be copied: {error}") from None


def _frames(path: str) -> Iterator[bytes]:
    chunks = read_chunks(path)
    return Wire(lambda: next(chunks, b""), lambda _: None).receive_stream()


_CHECKPOINTS = "checkpoints"
_PATIENCE_SECONDS = 20


def copy_of(run: RunFolder, alias: str) -> Path:
    return run.path / _CHECKPOINTS / safe_name(alias)


@contextlib.contextmanager
def _using(run: RunFolder, alias: str) -> Iterator[str]:
    """Locks this machine's copy of a node's checkpoint against other threads and controllers, and yields its path."""
    try:
        with locked(str(run.state / f"checkpoint-{safe_name(alias)}.lock")):
            finish_swap(path := str(copy_of(run, alias)))
            yield path
    except (OSError, RefusedError) as error:
        raise NodeError(f"its checkpoint could not be copied: {describe(error)}") from None


def fetch_checkpoint(run: RunFolder, agent: AgentClient) -> None:
    """Fetches a node's checkpoint. It waits for a while if the job is saving."""
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while not _try_to_fetch(run, agent):
        if time.monotonic() > give_up:
            raise NodeError("its checkpoint was not fetched, since it keeps changing")
        time.sleep(0.2)


def _try_to_fetch(run: RunFolder, agent: AgentClient) -> bool:
    """Fetches the checkpoint, or returns False if the job was saving. An empty folder never replaces our copy."""
    with _using(run, agent.node.alias) as path:
        request = FetchCheckpoint(run=run.id, have=files_of(path))
        has_files, is_fetched = agent.download(request, functools.partial(receive_folder, path))
    if is_fetched:
        log.debug("%s: fetched the job's checkpoint", agent.node.alias)
    return is_fetched or not has_files


def fetch_copy(run: RunFolder, owner: str, agent: AgentClient) -> None:
    """Fetches the node's copy of the checkpoint of `owner`, which is gone, unless this machine's is as new."""

    def latest(files: KnownFiles) -> int:
        return max((modified for _, modified in files.values()), default=0)

    with _using(run, owner) as path:
        if latest(agent.call(ListCopy(run=run.id, owner=owner))) > latest(have := files_of(path)):
            agent.download(
                FetchCopy(run=run.id, owner=owner, have=have), functools.partial(receive_folder, path)
            )


def restore_if_lost(run: RunFolder, agent: AgentClient, say: Say) -> None:
    alias = agent.node.alias
    if not agent.call(GetContents(run=run.id))["has_checkpoint"] and restore(run, alias, agent):
        say(f"{alias} lacked its checkpoint, and goes on from this machine's copy")


def restore(run: RunFolder, alias: str, agent: AgentClient) -> bool:
    """Replaces the agent's checkpoint with our copy of that of `alias`. Returns False if we have none."""
    with _using(run, alias) as path:
        if has_copy := Path(path).is_dir():
            agent.call(RestoreCheckpoint(run=run.id), send=send_folder(path, {}))
        return has_copy


def pass_on_checkpoint(run: RunFolder, sessions: SessionPool, old: str, new: str) -> None:
    """Gives `new` the checkpoint of `old`: from that node if it answers, and else from this machine's copy."""
    if old in sessions.agents:
        sessions.each(functools.partial(fetch_checkpoint, run), [old])
    if sessions.use(new, functools.partial(restore, run, old)):
        sessions.use(new, functools.partial(fetch_checkpoint, run))


@contextlib.contextmanager
def following_checkpoints(run: RunFolder, inventory: Inventory, say: Say) -> Iterator[None]:
    """Fetches the job's checkpoints from time to time while the block runs, over logins of its own."""
    idle_limit, over = 6 * inventory.ssh.connect_timeout + 5, threading.Event()
    sessions = SessionPool(
        run.nodes(inventory), inventory.ssh, lambda agent: agent.call(EndWhenIdle(seconds=idle_limit))
    )
    began = run.info.get("began", run.info["created"])
    warned: set[str] = set()

    def fetch(agent: AgentClient) -> tuple[bool, float]:
        start, is_current = time.monotonic(), True
        try:
            is_current = _try_to_fetch(run, agent)
        except UnreachableError:
            raise
        except NodeError as error:
            if agent.node.alias not in warned and not over.is_set():
                warned.add(agent.node.alias)
                say(f"warning: {agent.node.alias}: the checkpoint stays there only: {error}")
        return is_current, time.monotonic() - start

    def follow() -> None:
        pause = copy_pause(0, 0)
        with sessions:
            while not over.wait(pause):
                fetched = [each for each in sessions.each(fetch).values() if isinstance(each, tuple)]
                age = (time.time() - began) * all(is_current for is_current, _ in fetched)
                pause = copy_pause(age, max((seconds for _, seconds in fetched), default=0))
                if pause > idle_limit / 3:
                    sessions.close()

    thread = start_thread(follow)
    try:
        yield
    finally:
        over.set()
        for agent in list(sessions.agents.values()):
            agent.channel.hang_up()
        thread.join(2)
