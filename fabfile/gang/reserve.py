"""Reserves a gang's slots and GPUs on its nodes, or waits until they are free.

Gangs that wait take machines in one order, which all agree on, and only one at a time queues on a machine.
So a gang never waits for anything that is held by one that waits for it.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping

from ..errors import NodeError, Say
from ..inventory.names import fold_reasons
from ..protocol.gang.reserve import BeginTurn, EndTurn, Reserve, Reserved, Share, Unreserve, WhenFull
from ..transport.agent_client import AgentClient
from ..transport.group import failures, successes
from ..transport.sessions import SessionPool, node_failures


class GangReservation:
    """It lasts until `drop`, or as long as the logins do. A gang that is released takes it along."""

    def __init__(
        self,
        sessions: SessionPool,
        workers: Mapping[str, int],
        say: Say,
        *,
        slots: Mapping[str, int] | None = None,
        launch: str | None = None,
    ) -> None:
        """By node, the number of workers, and of `slots` if that differs. `launch` is as in Share."""
        self._sessions, self._say, self._launch = sessions, say, launch
        self._id = os.urandom(8).hex()
        self._workers, self._slots = workers, slots or workers

    def take(self, wait: bool = False) -> dict[str, Reserved]:
        """Without `wait`, it warns of full nodes and uses them anyway. A node that has its share keeps it."""
        try:
            return self._take(wait)
        except NodeError:
            self.drop()
            raise

    def _take(self, wait: bool) -> dict[str, Reserved]:
        answers = self._ask_all("give up" if wait else "take")
        obstacles = {alias: each["obstacle"] for alias, each in answers.items() if each["obstacle"]}
        if obstacles and wait:
            self.drop()
            self._queue(answers)
            return self._ask_all("take")
        for line in fold_reasons(obstacles):
            self._say(f"warning: {line}. Starting anyway. To queue instead, give --wait.")
        return answers

    def drop(self) -> None:
        logged_in = [alias for alias in self._slots if alias in self._sessions.agents]
        self._sessions.each(lambda agent: agent.call(Unreserve()), logged_in)

    def _ask_all(self, when_full: WhenFull) -> dict[str, Reserved]:
        """A login that has died since its last use is made again."""
        was_open = set(self._sessions.agents)
        outcomes = self._sessions.each(lambda agent: self._ask(agent, when_full), self._slots)
        if died := [alias for alias in was_open & outcomes.keys() if alias not in self._sessions.agents]:
            outcomes |= self._sessions.each(lambda agent: self._ask(agent, when_full), died)
        if errors := failures(outcomes):
            raise node_failures(errors)
        return successes(outcomes)

    def _ask(self, agent: AgentClient, when_full: WhenFull) -> Reserved:
        alias = agent.node.alias
        share = Share(
            gang=self._id,
            slots=self._slots[alias],
            workers=self._workers.get(alias, 0),
            node_slots=agent.slots,
            launch=self._launch,
        )
        return agent.stream(Reserve(share=share, when_full=when_full), lambda why: self._tell(alias, why))

    def _tell(self, alias: str, why: str) -> None:
        self._say(f"Waiting for {alias}: {why}")

    def _queue(self, answers: dict[str, Reserved]) -> None:
        def machine(alias: str) -> str:
            return answers[alias]["machine"]

        for _, aliases in itertools.groupby(sorted(answers, key=machine), key=machine):
            self._queue_on_machine(*aliases)

    def _queue_on_machine(self, first: str, *rest: str) -> None:
        alias, sessions = first, self._sessions
        try:
            sessions.use(first, lambda agent: agent.stream(BeginTurn(), lambda why: self._tell(first, why)))
            sessions.use(first, lambda agent: self._ask(agent, "queue"))
            for alias in rest:
                sessions.use(alias, lambda agent: self._ask(agent, "queue first"))
            sessions.call(alias := first, EndTurn())
        except NodeError as error:
            sessions.drop(first)  # That ends its turn too.
            raise type(error)(f"{alias}: {error}") from None
