"""Checks, prepares, starts and stops this node's part in a rented job. Its entry runs at most once."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Iterator
from typing import Any

from ...common.errors import RefusedError
from ...common.files import locked, read_chunks, read_json, remove_file, replace_file, write_json
from ...protocol.rental.job import ENDED, FORMAT, NEW, RUNNING, STATE, STOPPED, WRAPPER, Job
from .. import facts
from ..session import Session
from . import archive, wrapper
from .container import Container, NameTakenError
from .process import PlainProcess

_LINES_SHOWN = 15


def check(session: Session, job: dict[str, Any]) -> dict[str, Any]:
    """Makes no folder and fetches nothing."""
    with _member(session, Job(**job), make=False) as member:
        report = member.report()
        if report["state"] == NEW:
            member.runner(member.job.runtime).check()
    return {**report, "gpus": facts.gpus(session)}


def prepare(session: Session, job: dict[str, Any]) -> dict[str, Any]:
    """All that can fail or take long without the token."""
    with _member(session, Job(**job)) as member:
        archive.install(member.job, member.mind_the_controller)
        replace_file(member.job.path(WRAPPER), read_chunks(wrapper.__file__))
        member.runner(member.job.runtime).prepare()
    return {}


def start(session: Session, job: dict[str, Any], token: str) -> dict[str, Any]:
    with _member(session, Job(**job)) as member:
        report = member.report()
        return member.start(token) if report["state"] == NEW else report


def stop(session: Session, job: dict[str, Any]) -> dict[str, Any]:
    with _member(session, Job(**job)) as member:
        return member.stop()


@contextlib.contextmanager
def _member(session: Session, job: Job, make: bool = True) -> Iterator[_Member]:
    if make:
        for folder in (job.path(), job.path(STATE)):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)
    is_known = os.path.isdir(job.path(STATE))
    with locked(job.path(job.state_file("lock"))) if is_known else contextlib.nullcontext():
        if is_known:
            remove_file(job.path(job.token_file))  # that of a start which was killed
        yield _Member(session, job)


class _Member:
    """Its record names the runtime that a start of ours used, and says whether teardown has been here."""

    def __init__(self, session: Session, job: Job) -> None:
        self.job = job
        self._session = session
        self._record_file = job.path(job.state_file("json"))
        self._record: dict[str, Any] = read_json(self._record_file, {})
        if self._record.get("format", FORMAT) > FORMAT:
            raise RefusedError(f"{self._record_file} was written by a newer fabfleet. Upgrade this one.")
        self._runner = self.runner(self._record.get("runtime") or job.runtime)

    def runner(self, runtime: str) -> PlainProcess | Container:
        if runtime == "none":
            return PlainProcess(self._session, self.job)
        return Container(self._session, self.job, runtime, self.mind_the_controller)

    def mind_the_controller(self, pause: float = 0) -> None:
        if select.select([0], [], [], pause)[0]:
            self._session.wire.fill()  # raises once it has gone

    def _note(self, **keys: Any) -> None:
        self._record = {**self._record, **keys, "format": FORMAT}
        write_json(self._record_file, self._record, durable=True)

    def _has_entered(self) -> bool:
        return os.path.exists(self.job.path(self.job.entered_file))

    def report(self) -> dict[str, Any]:
        state, exit_code = self._runner.look()
        if self._has_entered():
            if state == NEW and isinstance(self._runner, Container):
                self._runner.check()  # an engine that is missing says nothing about its containers
            state = ENDED if state == NEW else state
        elif self._record.get("runtime"):
            state, exit_code = NEW, None  # whatever our start left has no token, and cannot run the entry
        if self._record.get("stopped") and state != RUNNING:
            state = STOPPED
        log = self._runner.log if state != NEW else None
        return {"state": state, "exit_code": exit_code, "folder": self.job.path(), "log": log}

    def start(self, token: str) -> dict[str, Any]:
        job = self.job
        arguments = [WRAPPER, job.token_file, job.entered_file, job.token_variable]
        arguments.append(archive.entry_of(job))
        self._runner.discard(ours=bool(self._record.get("runtime")))
        self._runner = self.runner(job.runtime)
        self._note(runtime=job.runtime)
        try:
            with self._token_on_disk(token):
                self._runner.launch(arguments)
                self._await_entry(token)
        except NameTakenError:
            self._note(runtime=None)
            if (report := self.report())["state"] == NEW:
                raise
            return report
        except (RefusedError, EOFError):
            if not self._has_entered():
                with contextlib.suppress(RefusedError):
                    self._runner.discard(ours=True)
                    self._note(runtime=None)
                raise
        return self._settle(token)

    @contextlib.contextmanager
    def _token_on_disk(self, token: str) -> Iterator[None]:
        path = self.job.path(self.job.token_file)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(token.encode())
            yield
        finally:
            remove_file(path)

    def _await_entry(self, token: str) -> None:
        deadline = time.monotonic() + self.job.start_timeout
        while not self._has_entered():
            if self._runner.look()[0] != RUNNING:
                raise RefusedError("it ended before it reached the entry" + self._last_lines(token))
            if time.monotonic() > deadline:
                raise RefusedError(
                    f"the entry had not begun after {self.job.start_timeout:g} s (bootstrap.start_timeout)"
                )
            self.mind_the_controller(0.1)

    def _settle(self, token: str) -> dict[str, Any]:
        """Watches the entry's first moments, in which a broken one fails."""
        deadline = time.monotonic() + self.job.settle
        while (report := self.report())["state"] == RUNNING and time.monotonic() < deadline:
            self.mind_the_controller(0.25)
        report["launched"] = True
        if report["state"] != RUNNING and report["exit_code"] != 0:
            status = "" if report["exit_code"] is None else f" with status {report['exit_code']}"
            report["error"] = f"the entry ended at once{status}{self._last_lines(token)}"
        return report

    def _last_lines(self, token: str) -> str:
        # Hidden before lines are cut, which could leave half of it.
        lines = self._runner.output().replace(token, "[hidden]").splitlines()[-_LINES_SHOWN:]
        return ":" + "".join(f"\n  {line[:500]}" for line in lines) if lines else ""

    def stop(self) -> dict[str, Any]:
        was_running = self.report()["state"] == RUNNING
        try:
            self._note(stopped=True)
        finally:  # a job that has filled the disk must still be stopped
            self._runner.stop()
        report = self.report()
        if report["state"] == RUNNING:
            report["error"] = "it still runs after being killed"
        return {**report, "was_running": was_running}
