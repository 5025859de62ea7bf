"""A real pool and its agent's requests, when the disk, the clock or another process gets in the way."""

import errno
import json
import os
import subprocess
import time

import pytest

from fabfile.agent.programs import program
from fabfile.agent.session import Session
from fabfile.agent.sweep import notify
from fabfile.agent.sweep.journal import Journal
from fabfile.common import processes
from fabfile.protocol.journal import round_on_node


@pytest.fixture
def run_pool(tmp_path):
    def run(*events, patch="", **keys):
        """Runs a pool on cell 0 until it exits, after the code `patch`. Returns the attempts' records."""
        (tmp_path / "attempts").mkdir()
        file = {"command": {"argv": [["true"]]}, "env": {}, "names": [], "needs_out": False, "cwd": ""}
        file |= {"timeout": None, "retries": 0, "has_cost": False, **keys}
        request = {"round": 1, "code": "code", "configs": [file], "slots": 1, "gpus": []}
        journal = Journal(str(tmp_path))
        settings = round_on_node(request, str(tmp_path), 1, {}, {})
        journal.append([("round", settings), ("add", 0, 1, 1.0, 1, 0, 0, {}), *events])
        journal.close()
        pool = program("sweep.pool", str(tmp_path), "a", f"FABFLEET_MARK_{os.urandom(8).hex()}")
        code = pool.index("-c") + 1
        pool[code] = f"{pool[code].removesuffix('main()')}\n{patch}\nmain()"
        subprocess.run(pool, env=os.environ | {"FABFLEET_TMP": str(tmp_path)}, check=True, timeout=20)
        events = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
        return [event[1] for event in events if event[0] == "end"]

    return run


@pytest.fixture
def session(tmp_path):
    node = {"alias": "a", "workdir": str(tmp_path), "python": "python3", "env": {}, "timeout": 60}
    return Session(None, node)


def test_a_cell_whose_checkpoint_folder_cannot_be_made_ends_and_says_why(run_pool, tmp_path):
    (tmp_path / "checkpoints").touch()
    (record,) = run_pool(needs_checkpoint=True)
    assert record["status"] == "failed"
    assert "cannot start it: Not a directory" in (tmp_path / f"attempts/{record['id']}.log").read_text()


def test_a_hold_from_before_the_clock_was_set_back_lapses(run_pool):
    (record,) = run_pool(("hold", [0], time.time() + 3600))
    assert record["status"] == "ok"


def test_no_cell_starts_while_an_agent_readies_a_later_round(run_pool, tmp_path):
    """The lapsed hold shows when the pool has had its chance to start the cell."""
    until_released = (
        "until grep -qs release journal.jsonl; do sleep 0.1; done; sleep 0.2; cp journal.jsonl seen"
    )
    with subprocess.Popen(["sh", "-c", until_released], cwd=tmp_path) as agent:
        (record,) = run_pool(("hold", [0], 0), ("expect", 2, processes.identify(agent.pid)))
    assert record["status"] == "ok" and '"start"' not in (tmp_path / "seen").read_text()


NOTE_LOCK_AT_EACH_SPAWN = """
import glob, os
from fabfile.agent.sweep import pool
from fabfile.common import children, locks

def spawn(*args, real=children.spawn, **keys):
    place = os.environ["FABFLEET_TMP"]
    with open(*glob.glob(f"{place}/*/machine-*.lock")) as lock, open(f"{place}/seen", "a") as seen:
        print("free" if locks.flock(lock.fileno()) else "held", file=seen)
    return real(*args, **keys)

children.spawn, pool._GRANT_SECONDS = spawn, 60
"""


@pytest.mark.parametrize(("keys", "lock"), [({}, "free"), ({"needs_checkpoint": True}, "held")])
def test_a_command_that_follows_another_locks_the_machine_only_for_a_checkpoint(
    run_pool, tmp_path, keys, lock
):
    more = [("add", cell, 1, 1.0, 1, 0, 0, {}) for cell in range(1, 4)]
    records = run_pool(*more, patch=NOTE_LOCK_AT_EACH_SPAWN, **keys)
    assert [record["status"] for record in records] == ["ok"] * 4
    seen = (tmp_path / "seen").read_text().split()
    assert len(seen) == 4 and lock in seen[1:] and set(seen) <= {"held", lock}


SIGNAL_WHILE_SOCKET_IS_IMPORTED = """
import signal, types
from fabfile.common import children

def spawn(*args, real=children.spawn, **keys):
    sys.modules["socket"] = types.ModuleType("socket")
    signal.raise_signal(signal.SIGURG)
    return real(*args, **keys)

children.spawn = spawn
"""


def test_a_pool_may_be_offered_values_in_the_middle_of_an_import(run_pool):
    (record,) = run_pool(patch=SIGNAL_WHILE_SOCKET_IS_IMPORTED)
    assert record["status"] == "ok"


def test_a_peer_whose_login_died_as_it_started_says_so(tmp_path):
    done = subprocess.run(program("peers.process", str(tmp_path)), input="", capture_output=True, text=True)
    assert done.stderr == "the login that started this peer ended before it had sent the settings\n"


def test_a_round_is_not_announced_after_a_later_one(session):
    os.makedirs(f"{session.state}/run")
    notify.claim(session, "run", 2, True)
    assert notify.claim(session, "run", 1, False) == "an earlier controller"
    assert notify.claim(session, "run", 3, False) is None


def test_a_login_goes_on_if_a_full_disk_refuses_the_notice(session, monkeypatch):
    def refuse(path, _):
        raise OSError(errno.ENOSPC, "No space left on device", path)

    monkeypatch.setattr(notify, "write_json", refuse)
    notify.keep(session, "run", {"round": 1})
    assert notify.claim(session, "run", 1, False) is None
