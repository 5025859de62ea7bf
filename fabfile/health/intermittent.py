"""Traces a fault that comes and goes.

One pass proves little about such a fault, but each failure does: the cause is among the nodes that all failures
share. So trials leave out some of those nodes, until a single node or pair is left. That is blamed only after so
many passes without it that luck is an unlikely reason.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Collection

from .evidence import Evidence, Subset

_RISK = 0.003
"""The accepted chance that a set which holds the fault passes all of its trials."""
_MOST_PASSES = 60
"""For each of --repeats. A fault that needs more passes to be ruled out is too rare to trace."""


def trace(evidence: Evidence, nodes: Subset, blamed: Collection[str], repeats: int) -> Subset | None:
    """The node or pair behind the failures that have no `blamed` node, or () if there are no such failures.

    It is None if the failures cannot be put down to particular nodes, `blamed` included.
    """
    others = tuple(node for node in nodes if node not in blamed)
    chance = random.Random(0)
    shared: Subset = ()
    trials = 0
    while True:
        failed = [
            each for each in evidence.failed_sets if len(each) >= evidence.fewest and each.isdisjoint(blamed)
        ]
        now = evidence.ordered(frozenset.intersection(*failed)) if failed else ()
        if failed and not now:
            return None
        shared, trials = now, trials if now == shared else 0
        needed = _passes_needed(evidence, _holding(shared, blamed), _MOST_PASSES * repeats)
        if needed is None:
            return None
        if len(shared) > 2:
            # A random half holds both ends of a link one time in four.
            if trials >= 3 * needed:
                return None
            subset = _without(others, chance.sample(shared, len(shared) // 2))
        else:
            rest = _without(others, shared)
            if len(rest) < evidence.fewest:
                return None
            controls = [_without(others, [node]) for node in shared] or [rest]
            subset = min(controls, key=lambda each: len(evidence.outcomes(each)))
            if len(evidence.outcomes(subset)) >= needed:
                if not evidence.outcomes(rest):
                    subset = rest
                elif len(shared) < 2 or False in evidence.outcomes(shared):
                    return shared
                elif len(evidence.outcomes(shared)) < needed:
                    subset = shared  # a link is blamed only if its two ends also fail by themselves
                else:
                    return None
        evidence.run([subset])
        trials += repeats


def _without(nodes: Subset, unwanted: Collection[str]) -> Subset:
    left_out = set(unwanted)
    return tuple(node for node in nodes if node not in left_out)


def _holding(shared: Subset, blamed: Collection[str]) -> Callable[[frozenset[str]], bool]:
    """Tells which trials show how often the fault strikes."""
    if shared:
        return lambda nodes: nodes.issuperset(shared) and nodes.isdisjoint(blamed)
    return lambda nodes: not nodes.isdisjoint(blamed)


def _passes_needed(evidence: Evidence, has_fault: Callable[[frozenset[str]], bool], most: int) -> int | None:
    """How many passes in a row rule the fault out, by Laplace's rule of succession."""
    outcomes = evidence.outcomes_where(has_fault)
    # The first failure is why there is a search at all, so it says nothing about the rate.
    passes, count = outcomes.count(True), len(outcomes) - 1
    if passes >= count:
        return None
    luck = 1.0
    for more in range(most):
        luck *= (passes + more + 1) / (count + more + 2)
        if luck <= _RISK:
            return more + 1
    return None
