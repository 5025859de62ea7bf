"""Runs a rented job's entry in a Docker or Podman container."""

from __future__ import annotations

import json
import math
import os

from ...common import children
from ...common.errors import RefusedError
from ...protocol.rental.job import ENDED, NEW, RUNNING, Job, State
from ..facts import has_program
from ..session import Session
from .paths import JobPaths

QUERY_TIMEOUT = 60

# Podman 4 accepts --gpus and ignores it. SELinux would deny both the GPUs and the folder.
_ALL_GPUS = {
    "docker": ["--gpus", "all"],
    "podman": ["--device", "nvidia.com/gpu=all", "--security-opt", "label=disable"],
}


class NameTakenError(RefusedError):
    """Another launcher made the container between our check and our start."""


class Container:
    def __init__(self, session: Session, job: Job, engine: str) -> None:
        self._session = session
        self._job = job
        self._engine = engine
        self._name = f"emt-exp-{job['id']}-{job['index']}"
        self._installed = has_program(session, name=engine)
        self._exists = False
        self.log = f"{engine} logs {self._name}"

    def check(self) -> None:
        if not self._installed:
            raise RefusedError(
                f"{self._engine} is not installed. If the rental is a container already, use --runtime none."
            )

    def look(self) -> tuple[State, int | None]:
        if not self._installed:
            return NEW, None
        status, answer, _ = self._run(["container", "inspect", self._name])
        self._exists = status == 0
        if not self._exists:
            self._must(["info"])  # or a daemon that is down would pass for a job that never ran
            return NEW, None
        try:
            state = json.loads(answer)[0]["State"]
        except (ValueError, LookupError, TypeError):
            raise RefusedError(f"{self._engine} container inspect did not print a container") from None
        if state.get("Running") or state.get("Status") in ("paused", "stopping"):
            return RUNNING, None
        if state.get("Status") in ("created", "configured", "initialized"):
            return NEW, None
        return ENDED, state.get("ExitCode")

    def prepare(self) -> None:
        image = self._job["image"]
        if self._run(["image", "inspect", image])[0]:
            self._must(["pull", _qualified(image) if self._engine == "podman" else image], slow=True)

    def launch(self, arguments: list[str]) -> None:
        job = self._job
        words = ["run", "--detach", "--name", self._name, *_ALL_GPUS[self._engine], "--network", "host"]
        words += ["--volume", f"{JobPaths(job).folder}:/workspace", "--workdir", "/workspace"]
        words += ["--shm-size", f"{_shared_memory_mib()}m"]
        words += [word for name, value in job["env"].items() for word in ("--env", f"{name}={value}")]
        try:
            self._must([*words, "--entrypoint", "python", job["image"], *arguments], slow=True)
        except RefusedError as error:
            if self._name in str(error) and "is already in use" in str(error):
                raise NameTakenError(str(error)) from None
            raise

    def output(self) -> str:
        _, printed, errors = self._run(["logs", "--tail", "50", self._name])
        return printed + errors

    def stop(self) -> None:
        if self.look()[0] == RUNNING:
            grace = math.ceil(self._job["stop_timeout"])
            self._must(["stop", "-t", str(grace), self._name], timeout=grace + QUERY_TIMEOUT)

    def discard(self, ours: bool) -> None:
        """Frees the name from a container whose entry never ran. Another launcher's may start at any time."""
        self.look()
        if self._exists:
            self._must(["rm", *(["--force"] if ours else []), self._name])

    def _must(self, words: list[str], *, slow: bool = False, timeout: float = QUERY_TIMEOUT) -> None:
        status, printed, errors = self._run(words, slow, self._job["start_timeout"] if slow else timeout)
        if status:
            last_lines = " / ".join((errors.strip() or printed.strip()).splitlines()[-4:])
            raise RefusedError(f"{self._engine} {words[0]} failed with status {status}: {last_lines}")

    def _run(
        self, words: list[str], slow: bool = False, timeout: float = QUERY_TIMEOUT
    ) -> tuple[int, str, str]:
        """The status, stdout and stderr. A slow command is given up when the controller goes."""
        session = self._session
        meanwhile = session.check_controller if slow else lambda: None
        done = children.run([self._engine, *words], session.environment, timeout=timeout, meanwhile=meanwhile)
        if done.code is None:
            setting = " (bootstrap.start_timeout)" if slow else ""
            raise RefusedError(f"{self._engine} {words[0]} took over {timeout:g} s{setting}")
        return done.code, done.stdout, done.stderr


def _shared_memory_mib() -> int:
    """Half of the node's memory, as /dev/shm has outside a container. Only what is used is taken.

    The engines' default of 64 MiB is too little for PyTorch's DataLoader and for NCCL.
    """
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // 2**20


def _qualified(image: str) -> str:
    """The image that Docker means by this name. Podman would ask which registry, or try several."""
    first, slash, _ = image.partition("/")
    names_registry = slash and ("." in first or ":" in first or first == "localhost")
    return image if names_registry else f"docker.io/{image}"
