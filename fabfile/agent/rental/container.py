"""Runs a rented job's entry in a Docker or Podman container."""

from __future__ import annotations

import json
import math
import os
import signal
import tempfile
import time
from collections.abc import Callable

from ...common import processes
from ...common.errors import RefusedError
from ...protocol.rental.job import ENDED, NEW, RUNNING, Job
from ..facts import has_program
from ..session import Session

QUERY_TIMEOUT = 60

# Podman 4 accepts --gpus and ignores it. SELinux would deny both the GPUs and the folder.
_ALL_GPUS = {
    "docker": ["--gpus", "all"],
    "podman": ["--device", "nvidia.com/gpu=all", "--security-opt", "label=disable"],
}


class NameTakenError(RefusedError):
    """Another launcher made the container between our look and our start."""


class Container:
    def __init__(self, session: Session, job: Job, engine: str, meanwhile: Callable[[], None]) -> None:
        self._job = job
        self._engine = engine
        self._meanwhile = meanwhile
        self._name = f"emt-exp-{job.id}-{job.index}"
        self._installed = has_program(session, name=engine)
        self._exists = False
        self.log = f"{engine} logs {self._name}"

    def check(self) -> None:
        if not self._installed:
            raise RefusedError(
                f"{self._engine} is not installed. If the rental is a container already, use --runtime none."
            )

    def look(self) -> tuple[str, int | None]:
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
        image = self._job.image
        if self._run(["image", "inspect", image])[0]:
            self._must(["pull", _qualified(image) if self._engine == "podman" else image], slow=True)

    def launch(self, arguments: list[str]) -> None:
        job = self._job
        words = ["run", "--detach", "--name", self._name, *_ALL_GPUS[self._engine], "--network", "host"]
        words += ["--volume", f"{job.path()}:/workspace", "--workdir", "/workspace"]
        words += [word for name, value in job.env.items() for word in ("--env", f"{name}={value}")]
        try:
            self._must([*words, "--entrypoint", "python", job.image, *arguments], slow=True)
        except RefusedError as error:
            if self._name in str(error) and "is already in use" in str(error):
                raise NameTakenError(str(error)) from None
            raise

    def output(self) -> str:
        _, printed, errors = self._run(["logs", "--tail", "50", self._name])
        return printed + errors

    def stop(self) -> None:
        if self.look()[0] == RUNNING:
            grace = math.ceil(self._job.stop_timeout)
            self._must(["stop", "-t", str(grace), self._name], timeout=grace + QUERY_TIMEOUT)

    def discard(self, ours: bool) -> None:
        """Frees the name from a container whose entry never ran. Another launcher's may start at any time."""
        self.look()
        if self._exists:
            self._must(["rm", *(["--force"] if ours else []), self._name])

    def _must(self, words: list[str], *, slow: bool = False, timeout: float = QUERY_TIMEOUT) -> None:
        status, printed, errors = self._run(words, slow, self._job.start_timeout if slow else timeout)
        if status:
            last_lines = " / ".join((errors.strip() or printed.strip()).splitlines()[-4:])
            raise RefusedError(f"{self._engine} {words[0]} failed with status {status}: {last_lines}")

    def _run(
        self, words: list[str], slow: bool = False, timeout: float = QUERY_TIMEOUT
    ) -> tuple[int, str, str]:
        """The status, stdout and stderr. A slow command is given up when the controller goes."""
        deadline = time.monotonic() + timeout
        # Files, since Podman's monitor outlives the command and could hold a pipe open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            pid = processes.spawn([self._engine, *words], os.environ, "/", out.fileno(), errors.fileno())
            try:
                while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    if time.monotonic() > deadline:
                        setting = " (bootstrap.start_timeout)" if slow else ""
                        raise RefusedError(f"{self._engine} {words[0]} took over {timeout:g} s{setting}")
                    if slow:
                        self._meanwhile()
                    time.sleep(0.02)
            except BaseException:
                processes.send([-pid], signal.SIGKILL)
                raise
            out.seek(0)
            errors.seek(0)
            printed, complaints = (file.read().decode(errors="replace") for file in (out, errors))
        return processes.exit_code(ended[1]), printed, complaints


def _qualified(image: str) -> str:
    """The image that Docker means by this name. Podman would ask which registry, or try several."""
    first, slash, _ = image.partition("/")
    names_registry = slash and ("." in first or ":" in first or first == "localhost")
    return image if names_registry else f"docker.io/{image}"
