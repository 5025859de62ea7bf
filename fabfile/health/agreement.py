"""Holds a finding against every trial that was run."""

from __future__ import annotations

from .evidence import Evidence, Subset
from .finding import Finding

_RETRIES = 4
_SETS_RETRIED = 3


def unexplained(finding: Finding, evidence: Evidence) -> list[Subset]:
    """The sets that failed although they hold none of the finding's causes, smallest first."""
    failed = (nodes for nodes in evidence.failed_sets if not finding.predicts_failure(nodes))
    return [evidence.ordered(nodes) for nodes in sorted(failed, key=len)]


def contradicting(finding: Finding, evidence: Evidence) -> list[Subset]:
    """The sets that passed although they hold a cause or a set that failed, each after that failed set."""
    failed = sorted((nodes for nodes in evidence.failed_sets if len(nodes) >= evidence.fewest), key=len)
    found: list[frozenset[str]] = []
    for passed in evidence.passed_sets:
        inside = [nodes for nodes in failed if nodes <= passed]
        if inside or finding.predicts_failure(passed):
            found += [*inside[:1], passed]
    return [evidence.ordered(nodes) for nodes in dict.fromkeys(found)]


def retry_disagreements(finding: Finding, evidence: Evidence) -> None:
    """Runs the trials that do not fit again, until one changes its outcome and so shows an intermittent fault."""
    doubtful = contradicting(finding, evidence) or unexplained(finding, evidence)[:1]
    _retry(doubtful[:_SETS_RETRIED] * _RETRIES, evidence)


def retry_combination(members: Subset, evidence: Evidence, rounds: int) -> None:
    """That each member is needed rests on one pass without it, which an intermittent fault gives by luck."""
    without_one = []
    for left_out in members:
        others = frozenset(members) - {left_out}
        passed = [nodes for nodes in evidence.passed_sets if others <= nodes]
        if passed:
            without_one.append(max(map(evidence.ordered, passed), key=len))
    _retry([*without_one, *[members, *without_one] * rounds], evidence)


def _retry(subsets: list[Subset], evidence: Evidence) -> None:
    for subset in subsets:
        if not evidence.flaky_sets:
            evidence.run([subset])
