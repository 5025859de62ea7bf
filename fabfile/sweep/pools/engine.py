"""The ssh engine."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ...cluster.group import NodeGroup, failures, in_parallel, successes
from ...cluster.helper import Helper
from ...cluster.sync import Sync
from ...errors import NodeError
from .. import visits
from ..collector import Collector
from ..engine import Engine, LogPiece, Tick
from ..files import SweepFile
from ..outputs import Outputs
from ..plan import plan, predicted_finish
from ..store import Store
from .roster import capacity, refuse_misfits, starting_pace, write_assignment


class PoolEngine(Engine):
    """run.json's `unsettled` lists the nodes that may still have cells to run or results to collect."""

    def check(self, files: list[SweepFile], *, detach: bool, no_sync: bool) -> None:
        refuse_misfits(files, self.inventory.chosen(self.settings))

    def plan(self, store: Store) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The assignment, and a summary of each node's share. Contacts no node."""
        nodes = self.inventory.chosen(self.settings)
        pace = starting_pace(self.inventory, nodes)
        widest = max(cell.needs.slots for cell in store.cells)
        sizes = [capacity(node, widest, pace.speed(node.alias)) for node in nodes]
        if unknown := [node.alias for node in nodes if node.slots is None]:
            self.say(
                f"{', '.join(unknown)}: slots: auto counts as {widest} here, since no node is contacted."
            )
        shares = plan(store.cells, range(len(store.cells)), sizes)
        summary = [
            {"node": size.alias, "slots": size.slots, "speed": size.speed, "cells": len(share)}
            | {
                "cost": sum(store.cells[n].cost for n in share),
                "finish": predicted_finish(store.cells, share, size),
            }
            for size, share in zip(sizes, shares.values(), strict=True)
        ]
        return write_assignment(store, sizes, shares), summary

    def drive(self, store: Store, sync: Sync | None, tick: Tick, *, detach: bool) -> dict[str, str]:
        from .dispatch import Dispatch

        dispatch = Dispatch(store, self.inventory, sync, self.say)
        failed = dispatch.run(tick, detach=detach)
        self.took_all = None not in dispatch.board.custody.owner.values()
        self.running = sum(len(seat.load.running) for seat in dispatch.board.seats.values())
        return failed

    def _group(self, store: Store, *, everyone: bool = False) -> NodeGroup:
        unsettled = store.run.info.get("unsettled", ())
        nodes = [node for node in store.run.nodes(self.inventory) if everyone or node.alias in unsettled]
        return NodeGroup(nodes, self.inventory.ssh)

    def stop(self, store: Store) -> dict[str, str]:
        def stop_there(helper: Helper) -> None:
            helper.call("desk.stop", folder=store.remote_folder(helper.node.alias), round=store.round)

        return failures(self._group(store).with_helpers(stop_there))

    def collect(self, store: Store) -> dict[str, str]:
        outputs = Outputs(store.run, self.say)

        def fetch(helper: Helper) -> dict[str, Any]:
            alias = helper.node.alias
            with store.lock:
                known = {"cursor": store.cursors.get(alias, {}).get(""), "outputs": outputs.known(alias)}
            collector = Collector(store, outputs, alias, helper.receive)
            left: dict[str, Any] = helper.stream(
                "desk.collect", {"folder": store.remote_folder(alias), **known}, on_frame=collector
            )
            return left

        outcomes = self._group(store).with_helpers(fetch)
        for alias, left in successes(outcomes).items():
            self.running += left["running"]
            if left["has_work"] and not left["has_pool"]:
                self.say(f"{alias}: cells are queued there, but its pool has ended. watch starts it again.")
        settled = {alias for alias, left in successes(outcomes).items() if not left["has_work"]}
        if settled:
            store.run.update(unsettled=sorted(set(store.run.info["unsettled"]) - settled))
        return failures(outcomes)

    def clean(self, store: Store, force: bool) -> dict[str, str]:
        outputs = Outputs(store.run, self.say)
        group = self._group(store, everyone=True)
        return failures(
            group.with_helpers(lambda there: visits.clean(store, outputs, there, there.node.alias, force))
        )

    def probe_node(self, store: Store, helper: Helper) -> None:
        visits.probe(self, store, helper, helper.node.alias)

    def live_logs(self, store: Store, cell: int | None, most: int | None, follow: bool) -> Iterator[LogPiece]:
        with contextlib.ExitStack() as stack:
            helpers = [stack.enter_context(h) for h in self._reporting(self._group(store), Helper).values()]

            def read() -> tuple[list[LogPiece], bool]:
                answers = self._reporting(
                    helpers, lambda h: visits.read_logs(store, h, h.node.alias, cell, most)
                )
                helpers[:] = [helper for helper in helpers if helper.node.alias in answers]
                pieces = [piece for pieces, _ in answers.values() for piece in pieces]
                return pieces, any(goes_on for _, goes_on in answers.values())

            yield from visits.follow_logs(read, follow)

    def _reporting(self, items: list[Any], work: Callable[[Any], Any]) -> dict[str, Any]:
        """What the nodes that answer say. The others are named, and passed over."""
        answers = {}
        for item, answer in in_parallel(items, work):
            if isinstance(answer, NodeError):
                self.say(f"{item.node.alias}: {answer}")
            else:
                answers[item.node.alias] = answer
        return answers
