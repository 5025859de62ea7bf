"""Where a member keeps a rented job's files."""

from __future__ import annotations

import os

from ...protocol.rental.job import Job

STATE = ".fabfleet"
WRAPPER = f"{STATE}/become_entry.py"


class JobPaths:
    """The paths start at the job's folder, so that they hold inside a container too."""

    def __init__(self, job: Job) -> None:
        self.folder = os.path.join(os.path.expanduser("~"), "emt-experiments", job["id"])
        self.code = f"runtime-{job['sha256'][:16]}"
        self.log = f"node-{job['index']}.log"
        # Each member has its own, since members may share a home.
        state = f"{STATE}/node-{job['index']}"
        self.lock = f"{state}.lock"
        self.record = f"{state}.json"
        self.exit_record = f"{state}.exit.json"
        self.unpacking = f"{state}.unpacking"
        self.token = f"{state}.token"
        self.entered = f"{state}.entered"
        """This file exists from the moment that the entry is certain to run."""

    def absolute(self, *inner: str) -> str:
        return os.path.join(self.folder, *inner)
