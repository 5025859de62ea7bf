"""A GPU that fails every cell, with the real journal and admission, and a clock of our own."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from fabfile.agent.reservations import Reservations
from fabfile.agent.sweep.admission import Admission
from fabfile.agent.sweep.journal import Journal, new_start


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setattr(Admission, "_has_looked", lambda *_: True)  # nobody else uses these GPUs

    def run(outcome, count, *, gpus=4, needs=1, retries=0):
        """`outcome(cell, gpus, attempt)` is whether it passes, and how long it takes. Returns the records."""
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        journal = Journal(str(folder))
        node = {"slots": gpus, "gpus": [str(gpu) for gpu in range(gpus)]}
        cells = [("add", cell, 1, 1.0, 1, needs, 0, {}) for cell in range(count)]
        journal.append([("round", {"round": 1, "configs": [{"retries": retries}], **node}), *cells])
        admission = Admission(journal, Reservations("a", str(folder)))
        now, running, records, attempts = 0, {}, [], Counter()
        clock = SimpleNamespace(time=lambda: now)
        for module in ("journal", "admission"):
            monkeypatch.setattr(f"fabfile.agent.sweep.{module}.time", clock)
        while journal.has_work:
            while chosen := admission.next([each[3].holding() for each in running.values()], []):
                cell, given = journal.cell_at(chosen[0]).cell, chosen[1]
                journal.append([new_start(cell, given.slots[0])])
                ok, wall = outcome(cell, given.gpus, attempts[cell])
                running[cell] = now + wall, ok, wall, given
                attempts[cell] += 1
            cell = min(running, key=lambda cell: running[cell][0])
            if journal.queued and running[cell][0] > now + 10:
                now += 10
                continue
            now, ok, wall, given = running.pop(cell)
            records.append(
                journal.record(cell, "ok" if ok else "failed", {"gpus": given.gpus, "wall_s": wall})
            )
            journal.judge_gpus(records[-1])
            journal.append([("end", records[-1])])
        journal.close()
        return records

    return run


def failed(records):
    return sorted(each["cell"] for each in records if each["status"] == "failed" and not each["again"])


def named(records):
    return sorted(gpu for each in records for gpu in each.get("bad_gpus", ()))


def broken(*bad):
    return lambda cell, gpus, attempt: (False, 0.2) if set(bad) & set(gpus) else (True, 100 + cell)


@pytest.mark.parametrize("bad", [["0"], ["3"], ["1", "2"], ["0", "1", "2"]])
def test_bad_gpus_are_named_and_cost_no_cell(simulate, bad):
    records = simulate(broken(*bad), 16)
    assert (failed(records), named(records)) == ([], bad)
    assert len(simulate(broken(*bad), 100)) <= 100 + 25 * len(bad)


def test_cells_go_on_while_the_other_gpus_are_busy_for_long(simulate):
    records = simulate(lambda cell, *_: (not 3 <= cell < 8, 5000 if cell < 3 else 1), 20)
    assert failed(records) == [3, 4, 5, 6, 7] and [each["cell"] for each in records[-3:]] == [0, 1, 2]


def test_a_gpu_that_breaks_later_costs_no_cell_either(simulate):
    records = simulate(lambda cell, gpus, _: (False, 1) if cell > 20 and "2" in gpus else (True, 60), 60)
    assert (failed(records), named(records)) == ([], ["2"])


def test_cells_that_need_the_bad_gpu_fail_and_do_not_wait(simulate):
    assert failed(simulate(broken("1"), 5, needs=4)) == [0, 1, 2, 3, 4]
    assert failed(simulate(broken("1"), 8, needs=2)) == []


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_cells_that_fail_anywhere_blame_no_gpu_and_few_run_twice(simulate, share):
    for seed in range(3):
        wrong = set(random.Random(seed).sample(range(300), int(300 * share)))
        records = simulate(lambda cell, *_, wrong=wrong: (False, 1) if cell in wrong else (True, 50), 300)
        assert (failed(records), named(records)) == (sorted(wrong), [])
        assert len(records) <= 300 + 4 * 10


def test_a_retry_waits_for_another_gpu_only_while_other_cells_want_its_own(simulate):
    def places(count):
        records = simulate(
            lambda cell, _, attempt: (cell > 0 or attempt > 0, 100 + 900 * cell), count, gpus=2, retries=1
        )
        return [each["gpus"] for each in records if each["cell"] == 0]

    assert places(6) == [["0"], ["1"]]
    assert places(2) == [["0"], ["0"]]
