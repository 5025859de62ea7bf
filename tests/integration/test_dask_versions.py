"""Dask clusters whose Python, `distributed` or environment is not the controller's."""

import contextlib
import importlib.metadata
import sys

import pytest

from support.dask import DaskCluster
from support.fleet import REPOSITORY
from support.waiting import lacking

CELL = "import json, os, sys; print(json.dumps(dict(minor=sys.version_info[1], libs=os.environ['LIBS'])))"


@pytest.fixture
def other_python():
    python = (REPOSITORY / ".venv-clients/python312").resolve() / "bin/python"
    if sys.version_info[:2] == (3, 12):
        pytest.skip("the controller's Python is 3.12 too")
    return str(python) if python.exists() else lacking("Python 3.12 with Dask")


@contextlib.contextmanager
def workers(lan, kind, python, env):
    """The flags for one worker, n1, behind --scheduler or started by the sweep."""
    if kind == "own":
        lan.add_node("n1", python=python, env=env)
        yield ["--engine", "dask"]
        return
    cluster = DaskCluster(lan, ["n1"], python=python, env=env)
    try:
        yield ["--scheduler", cluster.address]
    finally:
        cluster.stop()


@pytest.mark.parametrize("kind", ["scheduler", "own"])
def test_cells_run_on_another_minor_version_of_python_in_the_workers_environment(lan, other_python, kind):
    lan.write("cell.py", CELL)
    lan.write("sweep.yaml", {"command": "{python} cell.py", "grid": {"i": [0, 1]}})
    lan.configure(project={"env": {"LIBS": "/mine:$LIBS"}})
    env = {"LIBS": "/theirs:$LIBS" if kind == "own" else "/theirs"}
    with workers(lan, kind, other_python, env) as flags:
        done = lan.run("scatter", "--configs", "sweep.yaml", *flags, env={"LIBS": "/controller"})
    libraries = "/theirs:/mine" if kind == "own" else "/mine:/theirs"
    assert [row["result"] for row in lan.rows()] == [{"minor": 12, "libs": libraries}] * 2
    assert "Warning" not in done.stderr


@pytest.mark.parametrize("kind", ["scheduler", "own"])
def test_another_version_of_distributed_is_named_before_a_cell_starts(lan, other_python, kind):
    """Only the number differs here, so the sweep must also work."""
    found = lan.folder / "packages/distributed-2025.1.0.dist-info"
    found.mkdir(parents=True)
    (found / "METADATA").write_text("Name: distributed\nVersion: 2025.1.0\n")
    lan.write("sweep.yaml", {"command": f"until [ -e '{lan.folder}/go' ]; do sleep 0.05; done"})
    with workers(lan, kind, other_python, {"PYTHONPATH": str(found.parent)}) as flags:
        running = lan.start("scatter", "--configs", "sweep.yaml", *flags)
        place = "n1" if kind == "own" else f"tcp://{lan.network.addresses['n1']}"
        running.wait_for_text(f"is {importlib.metadata.version('distributed')} here, but 2025.1.0 on {place}")
        (lan.folder / "go").touch()
        running.finish()
    assert [row["status"] for row in lan.rows()] == ["ok"]


@pytest.mark.parametrize("old", ["scheduler", "workers"])
def test_a_version_of_distributed_that_cannot_work_is_refused_by_name(lan, old):
    python = REPOSITORY / ".venv-clients/old-dask/bin/python"
    if not python.exists():
        lacking("an old Dask")
    lan.write("sweep.yaml", {"command": "true"})
    cluster = DaskCluster(lan, ["n1"], python=python, scheduler_python=python if old == "scheduler" else None)
    try:
        done = lan.run("scatter", "--configs", "sweep.yaml", "--scheduler", cluster.address, expect=1)
        assert cluster.workers["n1"].poll() is None
    finally:
        cluster.stop()
    assert "but 2024.8.0 on " + ("the scheduler" if old == "scheduler" else "tcp://") in done.stderr
