"""What the trials have shown so far, so that the search does not run a trial whose outcome is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

Subset = tuple[str, ...]
RunTrials = Callable[[list[Subset]], list[bool]]
"""Runs a trial on each subset, and says which passed. The subsets of one call share no node."""


class Evidence:
    """A set fails if any of its trials did. A part of a set that passed is taken to pass."""

    def __init__(self, nodes: Sequence[str], run: RunTrials, repeats: int, concurrency: int) -> None:
        self._position = {node: at for at, node in enumerate(nodes)}
        self._run = run
        self._repeats = repeats
        self._concurrency = concurrency
        self._outcomes: dict[frozenset[str], list[bool]] = {}
        self._passing: dict[frozenset[str], None] = {}
        self.fewest = 1
        """The smallest set that the command can run on. Smaller ones tell nothing, and are not tried."""

    def ordered(self, nodes: Iterable[str]) -> Subset:
        return tuple(sorted(nodes, key=self._position.__getitem__))

    def failing(self, subsets: Sequence[Subset]) -> list[Subset]:
        """Those of some disjoint subsets that fail."""
        subsets = [subset for subset in subsets if len(subset) >= self.fewest]
        self.run([subset for subset in subsets if not self._is_known(frozenset(subset))])
        return [subset for subset in subsets if False in self._outcomes.get(frozenset(subset), ())]

    def fails(self, subset: Subset) -> bool:
        return bool(self.failing([subset]))

    def passes_for_real(self, subset: Subset) -> bool:
        """By a trial of exactly this set."""
        if frozenset(subset) not in self._outcomes:
            self.run([subset])
        return frozenset(subset) in self._passing

    def fails_again(self, subset: Subset) -> bool:
        return not all(self.run([subset]))

    def first(self, subsets: Iterable[Subset], *, failing: bool) -> Subset | None:
        """The first that fails, or that passes. Neighbours that share no node are tried together."""
        waiting = list(subsets)
        while waiting:
            batch = [waiting.pop(0)]
            while waiting and len(batch) < self._concurrency and all(map(set(waiting[0]).isdisjoint, batch)):
                batch.append(waiting.pop(0))
            failed = self.failing(batch)
            if found := [subset for subset in batch if (subset in failed) == failing]:
                return found[0]
        return None

    def run(self, subsets: list[Subset]) -> list[bool]:
        """Tries each as often as was asked for, or until it has both passed and failed."""
        keys = [frozenset(subset) for subset in subsets]
        seen: dict[frozenset[str], set[bool]] = {key: set() for key in keys}
        for _ in range(self._repeats):
            due = [key for key in keys if len(seen[key]) < 2]
            for key, passed in zip(due, self._run(list(map(self.ordered, due))) if due else [], strict=True):
                seen[key].add(passed)
                self._record(key, passed)
        return [False not in seen[key] for key in keys]

    def _record(self, key: frozenset[str], passed: bool) -> None:
        self._outcomes.setdefault(key, []).append(passed)
        if all(self._outcomes[key]):
            self._passing[key] = None
        else:
            self._passing.pop(key, None)

    def _is_known(self, key: frozenset[str]) -> bool:
        return key in self._outcomes or any(key <= passed for passed in self._passing)

    def largest_passing(self, *, holding: str | None = None, without: Iterable[str] = ()) -> Subset:
        unwanted = set(without)
        fitting = [
            key for key in self._passing if (not holding or holding in key) and unwanted.isdisjoint(key)
        ]
        largest: frozenset[str] = max([frozenset(), *fitting], key=len)
        return self.ordered(largest)

    def outcomes(self, subset: Subset) -> list[bool]:
        """Whether each trial of exactly this set passed."""
        return self._outcomes.get(frozenset(subset), [])

    def outcomes_where(self, counts: Callable[[frozenset[str]], bool]) -> list[bool]:
        return [passed for key, outcomes in self._outcomes.items() if counts(key) for passed in outcomes]

    @property
    def some_node_passed_alone(self) -> bool:
        return any(len(key) == 1 and any(outcomes) for key, outcomes in self._outcomes.items())

    @property
    def something_passed(self) -> bool:
        return any(map(any, self._outcomes.values()))

    @property
    def failed_sets(self) -> list[frozenset[str]]:
        return [key for key, outcomes in self._outcomes.items() if not all(outcomes)]

    @property
    def passed_sets(self) -> list[frozenset[str]]:
        return [key for key, outcomes in self._outcomes.items() if any(outcomes)]

    @property
    def flaky_sets(self) -> list[Subset]:
        return [self.ordered(key) for key in self.failed_sets if any(self._outcomes[key])]
