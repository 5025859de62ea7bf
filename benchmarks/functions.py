"""Python calls, end to end, beside Dask and local joblib on as many slots."""

import sys
from typing import NamedTuple

from support.dask import DaskCluster

from .measure import Entry, Scoreboard
from .rig import Rig, rig

SLOTS = 2


class Work(NamedTuple):
    """`module`.py has `call(i)`, which is made for each i below `count`."""

    title: str
    module: str
    source: str
    count: int


_T_TEST = """
import numpy as np
from scipy import stats

def call(i):
    rng = np.random.default_rng(i)
    return float(stats.ttest_ind(rng.normal(size=200), rng.normal(size=200)).pvalue)
"""
SCIPY = Work("SciPy calls", "t_test", _T_TEST, 5_000)
EMPTY = Work("Empty calls", "empty", "def call(i):\n    return i\n", 50_000)

# The peers' programs do not import the module themselves, since a sweep's controller does not either.
_CALL = """
import importlib, sys
module, count = sys.argv[1], int(sys.argv[2])
def call(i, module=module): return importlib.import_module(module).call(i)
"""
_JOBLIB = f"""{_CALL}
import joblib
assert len(joblib.Parallel({SLOTS})(joblib.delayed(call)(i) for i in range(count))) == count
"""
_EXECUTOR = f"""{_CALL}
import fabfleet
with fabfleet.Cluster().executor() as pool:
    assert len(list(pool.map(call, range(count)))) == count
"""
_DASK = f"""{_CALL}
import distributed
own = dict(n_workers={SLOTS}, threads_per_worker=1, dashboard_address=None)
with distributed.Client(sys.argv[3]) if sys.argv[3:] else distributed.Client(**own) as client:
    assert len(client.gather(client.map(call, range(count)))) == count
"""


def _function_cells(fleet: Rig, work: Work) -> Entry:
    fleet.write("sweep.yaml", {"function": f"{work.module}.py:call", "grid": {"i": {"range": work.count}}})
    return Entry(
        lambda: fleet.fabfleet("scatter", "--configs", "sweep.yaml"),
        fleet.start_afresh,
        lambda: fleet.assert_all_ok(work.count),
    )


def _executor(fleet: Rig, work: Work) -> Entry:
    return Entry(
        lambda: fleet.start("-c", _EXECUTOR, work.module, work.count, program=[sys.executable]).finish(
            timeout=None
        ),
        fleet.start_afresh,
        lambda: fleet.assert_all_ok(work.count),
    )


OURS = {"function cells": _function_cells, "executor": _executor}
"""Each is held to the targets."""


def scipy_calls(board: Scoreboard) -> None:
    _calls(board, SCIPY)


def empty_calls(board: Scoreboard) -> None:
    _calls(board, EMPTY)


def _calls(board: Scoreboard, work: Work) -> None:
    with rig() as fleet:
        seconds = _race(board, fleet, work)
    for name in OURS:
        board.at_least(f"{work.title}, {name}: rate ÷ Dask's", seconds["Dask"] / seconds[name], 2)
        if work is SCIPY:
            board.at_least(f"{work.title}, {name}: rate ÷ joblib's", seconds["joblib"] / seconds[name], 0.7)


def _race(board: Scoreboard, fleet: Rig, work: Work) -> dict[str, float]:
    """Each starts a process for each slot, and we log in too. Dask is also timed on a cluster that is up already."""
    fleet.grow(1, slots=SLOTS, python=sys.executable)
    fleet.write(f"{work.module}.py", work.source)
    (fleet.folder / "modules").mkdir()
    (fleet.folder / f"modules/{work.module}.py").write_text(work.source)
    env = {"PYTHONPATH": str(fleet.folder / "modules"), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    names = [f"dask{number}" for number in range(SLOTS)]
    clusters: list[DaskCluster] = []

    def program(source: str, *more: str) -> None:
        fleet.start("-c", source, work.module, work.count, *more, program=[sys.executable]).finish(
            timeout=None
        )

    entries = {name: make(fleet, work) for name, make in OURS.items()}
    entries["joblib"] = Entry(lambda: program(_JOBLIB))
    entries["Dask"] = Entry(lambda: program(_DASK))
    already_up = Entry(
        lambda: program(_DASK, clusters[0].address),
        lambda: clusters.append(DaskCluster(fleet, names, threads=1, python=sys.executable, env=env)),
        lambda: clusters.pop().stop(),
    )
    if work is SCIPY:  # among the empty calls, which take Dask minutes, its start makes no difference
        entries["Dask, its cluster already up"] = already_up
    try:
        return board.race(f"{work.count:,} {work.title}, {SLOTS} slots", entries, short=work is SCIPY)
    finally:
        for cluster in clusters:
            cluster.stop()


_ARRAY_BYTES = 10**8
_SHARING = f"""
import fabfleet, numpy
array = numpy.random.default_rng(0).random({_ARRAY_BYTES // 8})
with fabfleet.Cluster().executor() as pool:
    futures = [pool.submit(lambda data, i: data[i::200].sum(), array, i) for i in range(200)]
    assert [future.result() for future in futures] == [array[i::200].sum() for i in range(200)]
"""


def shared_array(board: Scoreboard) -> None:
    """The kernel counts the bytes. The array is random, so that no compression could hide a second transfer."""
    with rig() as fleet:
        nodes = fleet.grow(2, slots=1, python=sys.executable)
        fleet.start("-c", _SHARING, program=[sys.executable]).finish(timeout=None)
        fleet.assert_all_ok(200)
        assert {row["node"] for row in fleet.rows()} == set(nodes), "a node ran no call"
        counters = (fleet.sh(fleet.remote(alias, "grep eth0: /proc/net/dev")).stdout for alias in nodes)
        most = max(int(line.partition(":")[2].split()[0]) for line in counters)
    board.at_most(
        "A 100 MB array in 200 calls: the most that a node received ÷ the array", most / _ARRAY_BYTES, 1.1
    )
