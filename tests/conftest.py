import contextlib
import gc
import io
import os
import signal
import sys
import zipfile

import pytest
from hypothesis import settings

from fabfile.transport.agent_client import agent_digest, agent_zip
from support import processes
from support.fleet import Fleet
from support.launch import mpi_env  # noqa: F401 (a fixture)
from support.slurm import start_slurm  # noqa: F401 (a fixture)
from support.sweeps import Trace
from support.tmux import Terminal

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Started in the background or by nohup, we would ignore these, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Each test has a new home, in which matplotlib would list the fonts again.
os.environ.setdefault("MPLCONFIGDIR", os.path.join(sys.prefix, "matplotlib"))
gc.set_threshold(20_000)


def pytest_configure(config):
    # Linux shares the processors out by session, and most programs under test start one of their own. In a common
    # session, the workers and their children would together get no more time than one such program.
    if hasattr(config, "workerinput"):
        os.setsid()
        processes.take_longer_turns()


def pytest_keyboard_interrupt():
    """Ctrl-C does not reach the workers' sessions, and a worker that is killed later leaves its daemons behind."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for pid in processes.descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)


def pytest_collection_modifyitems(items):
    """Gives a worker a whole file, or all tests of one release, so that their common fixtures are made once."""
    for item in items:
        group = (
            item.callspec.params["release"][0]
            if "release" in item.fixturenames
            else item.nodeid.partition("::")[0]
        )
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()  # All that is loaded by now stays, so the collector need not go through it again and again.


@pytest.fixture(scope="session")
def agent_copy(tmp_path_factory):
    """All workers share it, so it is compiled once. Set `fleet.agent = None` for nodes that must install their own."""
    draft, base = tmp_path_factory.mktemp("agent"), tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / agent_digest()
    zipfile.ZipFile(io.BytesIO(agent_zip())).extractall(draft)
    draft.chmod(0o755)
    with contextlib.suppress(OSError):  # another worker came first
        draft.rename(folder)
    return folder


def _fleet(folder, **how):
    fleet = Fleet(folder, **how)
    try:
        yield fleet
        # Every test, whatever it is about, shows that nothing is left running.
        fleet.assert_no_processes()
    finally:
        fleet.close()


@pytest.fixture
def fleet(tmp_path, agent_copy):
    """An empty project, whose nodes will be sshd servers on loopback."""
    yield from _fleet(tmp_path, agent=agent_copy)


@pytest.fixture
def lan(tmp_path, agent_copy):
    """An empty project, whose nodes will be sshd servers in network namespaces."""
    yield from _fleet(tmp_path, namespaces=True, agent=agent_copy)


@pytest.fixture
def trace(fleet):
    return Trace(fleet)


@pytest.fixture
def terminal(fleet):
    terminal = Terminal(fleet)
    yield terminal
    terminal.close()


@pytest.fixture
def inside(fleet, monkeypatch):
    """The fleet, with this very process as its controller, for tests of the library."""
    monkeypatch.chdir(fleet.root)
    monkeypatch.delenv("FABFLEET_HOSTS", raising=False)
    for name in ("HOME", "FABFLEET_TMP", processes.VARIABLE):
        monkeypatch.setenv(name, fleet.env[name])
    return fleet
