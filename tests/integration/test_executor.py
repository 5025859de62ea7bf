"""An executor against real nodes: what travels, what `concurrent.futures` promises, and what a crash costs."""

import concurrent.futures as futures
import contextlib
import os
import sys
import time

import numpy
import pytest

from fabfile import CallError, CallTimeoutError, Cluster, InputError
from fabfile.protocol.calls import PutShared
from fabfile.transport.agent_client import AgentClient
from support import processes
from support.fleet import REPOSITORY
from support.waiting import lacking, wait_until

PYTHON = [sys.executable]


@contextlib.contextmanager
def executor(*name, **options):
    """A test that fails must not wait for calls that it has yet to let go."""
    with Cluster().executor(*name, **options) as pool:
        try:
            yield pool
        except BaseException:
            pool.run.stop()
            raise


def gated(folder):
    """A function that notes each start in `folder`, and then waits until the file `gate` is there."""

    def work(number, gate="gate"):
        with open(folder / "starts", "a") as file:
            file.write(f"{number}\n")
        print("working on", number)
        while not (folder / gate).exists():
            time.sleep(0.02)
        return number

    return work


def starts(folder):
    return sorted(map(int, (folder / "starts").read_text().split())) if (folder / "starts").exists() else []


SCRIPT = """
import dataclasses, os, pathlib, sys, time, traceback
import pytest
from fabfleet import CallError, Cluster
sys.path.insert(0, "../src")
import physics

@dataclasses.dataclass
class Point:
    x: int

class Refused(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code = code

def refuse(code):
    raise Refused(code, why="no")

def scaled(factor):
    return lambda x: factor * x

def meet(folder, name):  # it ends only once both nodes have a call, however late one of them has started
    (folder / f"met-{name}").touch()
    while len(list(folder.glob("met-*"))) < 2:
        time.sleep(0.02)

with Cluster().executor() as pool:
    assert list(pool.map(scaled(3), range(300))) == list(range(0, 900, 3))
    assert pool.submit(physics.energy, 2, speed=3).result() == 9
    assert pool.submit(lambda p: Point(p.x + 1), Point(1)).result() == Point(2)
    assert pool.submit(lambda: open("data.txt").read()).result() == "here"
    assert pool.submit(bytes, 10**6).result() == bytes(10**6)
    error = pool.submit(refuse, 7).exception()
    assert (type(error), str(error), error.code) == (Refused, "7: no", 7)
    shown = "".join(traceback.format_exception(pool.submit(physics.energy, "a", 1).exception()))
    assert "return mass * speed**2 / 2" in shown and " on a\\n" in shown.replace(" on b", " on a")
    with pytest.raises(CallError, match="_exit-306 failed on .*3"):
        pool.submit(os._exit, 3).result()
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        pool.submit(list, (x for x in ())).result()
    list(pool.map(meet, [pathlib.Path(sys.argv[1])] * 2, "xy"))
    last = pool.submit(physics.energy, 4, 1)
    unread = pool.map(bytes, [10**5] * 2)
assert next(unread) == bytes(10**5)
assert last.result(0) == 2
Cluster().executor().submit(scaled(2), 21).add_done_callback(lambda done: print("at exit", done.result()))
"""


def test_a_scripts_functions_classes_modules_and_exceptions_travel(fleet):
    fleet.add_nodes(a=1, b=1)  # their python3 has no cloudpickle
    fleet.write("src/physics.py", "def energy(mass, speed):\n    return mass * speed**2 / 2\n")
    fleet.write("work/data.txt", "here")
    fleet.write("work/script.py", SCRIPT)
    assert (
        fleet.run("script.py", fleet.folder, program=PYTHON, cwd=fleet.root / "work").stdout == "at exit 42\n"
    )
    run = min((fleet.root / "results").glob("2*")).name
    rows = {row["name"]: row for row in fleet.rows(run)}
    assert len(rows) == 312
    assert {row["node"] for row in rows.values()} == {"a", "b"}
    assert (rows["energy-300"]["params"], rows["energy-300"]["result"]) == ({"mass": 2, "speed": 3}, 9)
    assert (rows["refuse-304"]["status"], rows["refuse-304"]["note"]) == ("failed", "Refused: 7: no")
    assert "Only an executor that has a name" in fleet.run("rerun", "--run", run, "--all", expect=2).stderr
    assert "only its program" in fleet.run("resume", "--run", run, expect=2).stderr
    assert not list(fleet.folder.glob("**/fabfleet.pickle"))  # nobody could reuse them
    assert not list(fleet.workdir("a").glob(f".fabfleet/runs/{run}-????????/*/attempts"))
    fleet.run("clean", "--run", run)


def test_a_notebooks_functions_see_its_latest_values(fleet):
    fleet.add_node("a", slots=2)
    cells = [
        "from fabfleet import Cluster; pool = Cluster().executor(slots=2)",
        "scale = 2\ndef scaled(x): return scale * x",
        "print(pool.submit(scaled, 1).result())",
        "scale = 3",
        "print(pool.submit(scaled, 1).result()); pool.shutdown()",
    ]
    shell = (
        "import IPython, sys\nfor cell in sys.argv[1:]: IPython.InteractiveShell.instance().run_cell(cell)"
    )
    assert fleet.run("-c", shell, *cells, program=PYTHON).stdout == "2\n3\n"
    assert (fleet.root / "results/latest/state/records.jsonl").read_text().count('"slots":2') == 2


def test_futures_behave_as_the_standard_library_says(inside, tmp_path):
    inside.add_node("a", slots=1)
    work = gated(tmp_path)
    with executor() as pool:
        assert isinstance(pool, futures.Executor)
        assert pool.submit(os.getpid).result() == pool.submit(os.getpid).result()
        first, second, third, fourth = (pool.submit(work, number) for number in range(4))
        wait_until(first.running)
        with pytest.raises(futures.TimeoutError):
            first.result(0.01)
        assert not first.cancel()
        assert second.cancel() and second.cancel() and second.cancelled()
        assert futures.wait([first, second], 5, futures.FIRST_COMPLETED).done == {second}
        with pytest.raises(futures.TimeoutError):
            next(pool.map(work, [10, 11], timeout=0.01))
        assert pool.submit(abs, 0).cancel()
        # `map` gives its calls up without waiting.
        wait_until(lambda: pool.run.status(ask_nodes=False).dropped == 4)
        third.add_done_callback(lambda _: (fourth.cancel(), pool.submit(abs, 1)))
        (tmp_path / "gate").touch()
        assert [each.result() for each in futures.as_completed([first, third])] in ([0, 2], [2, 0])
        assert list(pool.map(abs, range(-5, 0), buffersize=2)) == [5, 4, 3, 2, 1]
        assert (3 in starts(tmp_path)) != fourth.cancelled()
        running, *waiting = (pool.submit(work, number, "other") for number in range(20, 30))
        wait_until(running.running)
        pool.shutdown(wait=False, cancel_futures=True)
        assert all(each.cancelled() for each in waiting) and not running.done()
        with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
            pool.submit(abs, 1)
        (tmp_path / "other").touch()
    assert running.result(0) == 20
    assert set(starts(tmp_path)) - {3} == {0, 2, 20}
    assert pool.run.status().queued == 0
    inside.assert_all_has_ended()


def test_status_logs_and_stop_see_it_and_a_lost_nodes_calls_move(inside, tmp_path):
    inside.configure(ssh={"connect_timeout": 2})
    _, b = inside.add_nodes(a=1, b=1)
    work = gated(tmp_path)
    with executor() as pool:
        moving = [pool.submit(work, number) for number in range(4)]
        wait_until(lambda: len(starts(tmp_path)) == 2)
        status = inside.run("status", "--json").json["runs"][0]
        assert (status["running"], status["queued"]) == (2, 2)
        wait_until(lambda: "working on" in inside.run("logs").stdout)
        b.stop()
        processes.kill([pid for pid, line in inside.processes().items() if str(b.home) in line])
        (tmp_path / "gate").touch()
        assert [each.result() for each in moving] == [0, 1, 2, 3]
        b.start()
        dropped, stopped = (pool.submit(work, number, "never") for number in (4, 5))
        wait_until(dropped.running)
        inside.run("stop", "--cell", "work-4")
        assert "work-4 was dropped from the run" in str(dropped.exception())
        inside.run("stop")
        assert isinstance(stopped.exception(), CallError) and "was stopped" in str(stopped.exception())
        with pytest.raises(RuntimeError, match=r"since the run \S+ was stopped"):
            pool.submit(abs, 1)
    assert {row["node"] for row in inside.rows()} == {"a"}


def test_each_call_gets_its_needs_and_a_large_argument_travels_once(inside, tmp_path, monkeypatch):
    for alias in "ab":
        inside.add_node(alias, slots=2, gpus=["3"], python=sys.executable)
    sent, call = [], AgentClient.call

    def noting(agent, request, **how):
        if isinstance(request, PutShared):
            sent.extend((agent.node.alias, size) for size in request.sizes.values() if size > 10**5)
        return call(agent, request, **how)

    def spoil(data, at):
        data["x"][at] += 1
        time.sleep(0.05)
        return float(data["x"].sum()), os.environ["CUDA_VISIBLE_DEVICES"]

    def flaky():
        with open(tmp_path / "tries", "a") as file:
            file.write("x")
        assert (tmp_path / "tries").read_text() == "xx"

    Cluster().scatter({"command": "true"}, "taken", wait=True)
    monkeypatch.setattr(AgentClient, "call", noting)
    for options, message in [
        ({"name": "taken"}, "is no executor's"),
        ({"gpus": 2}, "gpus: .*fits none"),
        ({"slots": 0}, "slots: expected"),
    ]:
        with pytest.raises(InputError, match=message):
            Cluster().executor(**options)
    array = numpy.zeros(10**5)
    with executor(gpus=1, retries=1) as pool:
        assert set(pool.map(spoil, [{"x": array}] * 20, range(20))) == {(1.0, "3")}
        assert len(sent) == len(set(sent)) > 0
        array[50_000] = 5
        assert pool.submit(spoil, {"x": array}, 0).result() == (6.0, "3")
        assert pool.submit(flaky).exception() is None
    assert not list(inside.folder.glob("**/shared"))
    with executor(timeout=0.3) as pool, pytest.raises(CallTimeoutError, match="sleep-0 ran past"):
        pool.submit(time.sleep, 60).result()


def test_code_goes_only_to_a_python_that_can_load_it(inside):
    old = REPOSITORY / ".venv/python3.9"
    inside.add_node("old", slots=1, python=str(old) if old.exists() else lacking("Python 3.9"))
    with executor() as pool:
        assert pool.submit(divmod, 7, 2).result() == (3, 1)
        with pytest.raises(CallError, match=r"old: it has Python 3\.9, which cannot .* Set python in hosts"):
            pool.submit(lambda: 1).result()
        inside.add_node("same", slots=1, python=sys.executable)
        wait_until(lambda: "same" in pool.run.folder.joinpath("state/run.json").read_text())
        assert set(pool.map(lambda _: sys.version_info[:2], range(20))) == {sys.version_info[:2]}


CRASHING = """
import dataclasses, pathlib, sys, time
from fabfleet import Cluster

@dataclasses.dataclass(frozen=True)
class Job:
    number: int
    tags: frozenset = frozenset("abcdefg")

def work(job, folder):
    with open(folder / "starts", "a") as file:
        file.write(f"{job.number}\\n")
    while job.number in (4, 6) and not (folder / f"gate{job.number}").exists():
        time.sleep(0.02)
    return job

with Cluster().executor(name="x") as pool:
    calls = [pool.submit(work, Job(number), pathlib.Path(sys.argv[1])) for number in map(int, sys.argv[2])]
    while not all(call.done() or call.running() for call in calls[:-1]):
        time.sleep(0.02)
    print("under way", flush=True)
    assert [call.result() for call in calls] == [Job(int(number)) for number in sys.argv[2]]
"""


def test_a_named_executor_goes_on_after_a_crash_and_workers_do_not_outlive_their_work(fleet, tmp_path):
    fleet.add_node("a", slots=1)

    def start(numbers, edit=""):
        fleet.write("script.py", edit + CRASHING)
        running = fleet.start("script.py", tmp_path, numbers, program=PYTHON)
        running.wait_for_text("under way")
        return running

    start("112345").kill()
    again = start("321145", "# This moves every line.\n")
    (tmp_path / "gate4").touch()
    again.finish()
    assert starts(tmp_path) == [1, 1, 2, 3, 4, 5]
    interrupted = start("167")
    interrupted.interrupt()
    assert "KeyboardInterrupt" in interrupted.finish(None).stderr
    fleet.assert_no_processes()
    start("167").kill()
    (tmp_path / "gate6").touch()
    fleet.assert_no_processes()
    assert starts(tmp_path) == [1, 1, 2, 3, 4, 5, 6, 6, 7]
