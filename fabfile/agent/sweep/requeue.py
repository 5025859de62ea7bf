"""Puts a task whose cells have checkpoints back into Slurm's queue, at the time limit or when it is preempted.

sbatch's --signal may come a minute early, and Slurm's own SIGTERM leaves only the site's KillWait. So the task keeps
its own deadline.
"""

from __future__ import annotations

import math
import os
import re
import time

from ...common import children
from ...common.errors import describe
from .checkpoints import checkpoint_path, has_files, run_folder_of, work_in
from .journal import Journal

_SPARE_SECONDS = 10


def seconds_in(text: str) -> float:
    """From Slurm's `1-02:03:04`. Anything else, such as UNLIMITED, is infinite."""
    if not (clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)):
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class Requeue:
    def __init__(self, journal: Journal, grace: float) -> None:
        self._journal, self._grace = journal, grace
        self._task = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        self._work_at_start = self._work()
        self._is_out_of_time = self._was_signalled = False
        self._limit = math.inf
        self._deadline = math.inf
        self._set_deadline(self._job())

    def _scontrol(self, *words: str) -> str:
        try:
            done = children.run(["scontrol", *words, self._task], os.environ, timeout=20)
        except OSError as error:
            done = children.Completed(127, "", describe(error))
        if done.code != 0:
            print(f"scontrol {words[0]} failed: {done.stderr.strip()}", flush=True)
        return done.stdout

    def _job(self) -> dict[str, str]:
        return dict(reversed(re.findall(r"(\w+)=(\S+)", self._scontrol("show", "job"))))

    def _set_deadline(self, job: dict[str, str]) -> None:
        self._limit, spent = seconds_in(job.get("TimeLimit", "")), seconds_in(job.get("RunTime", "0:0:0"))
        usable = max(self._limit - self._grace - _SPARE_SECONDS, self._limit / 10)
        self._deadline = time.monotonic() + usable - (spent if spent < math.inf else 0)

    def _work(self) -> dict[int, float]:
        """By each cell that is left, the seconds of work in its checkpoint."""
        run_folder = run_folder_of(self._journal.folder)
        paths = {cell: checkpoint_path(run_folder, cell) for cell in self._journal.queued}
        return {cell: work_in(path) if has_files(path) else 0 for cell, path in paths.items()}

    def is_out_of_time(self) -> bool:
        if not self._is_out_of_time and time.monotonic() >= self._deadline:
            job = self._job()
            if "TimeLimit" in job and seconds_in(job["TimeLimit"]) > self._limit:
                self._set_deadline(job)
            else:
                self._is_out_of_time = True
        return self._is_out_of_time

    def after_signal(self) -> None:
        """It asks at once, since SIGKILL may come before the cell has saved. `scancel` is final."""
        if not (self._was_signalled or self._is_out_of_time):
            self._was_signalled = True
            if _was_cut_short(self._job()):
                self._scontrol("requeue")

    def after_pool(self) -> None:
        self._journal.catch_up()
        if not (self._is_out_of_time and self._journal.has_work):
            return
        before, now = self._work_at_start, self._work()
        if now.keys() == before.keys() and all(now[cell] < before[cell] + 0.01 for cell in now):
            print("Its time was up and nothing new was in {checkpoint}, so it was not requeued.")
        elif (job := self._job()).get("JobState") == "RUNNING" or _was_cut_short(job):
            self._scontrol("requeue")


def _was_cut_short(job: dict[str, str]) -> bool:
    return job.get("Reason") == "TimeLimit" or job.get("PreemptTime", "None") != "None"
