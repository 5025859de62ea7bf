"""Node names and ranges of them, such as `gpu[01-04]`."""

import math
import re
from collections.abc import Iterable, Mapping

from ..config.value import Value

MAX_NODES = 4096
_PLAIN = re.compile(r"[^\W_][\w.+-]*|_[\w.+-]*")


def split_names(expression: str) -> list[str]:
    """Splits at commas and spaces outside brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", expression)


def expand_name(pattern: str, origin: Value) -> list[str]:
    if not _PLAIN.fullmatch(re.sub(r"\[[\d,/ -]+\]", "0", pattern)):
        raise origin.error(
            f"'{pattern}' is not a node name or a range such as gpu[01-04]. "
            "Names hold letters, digits and . _ + -"
        )
    if "[" not in pattern:
        return [pattern]
    if math.prod(_range_size(ranges) for ranges in re.findall(r"\[(.*?)\]", pattern)) > MAX_NODES:
        raise origin.error(f"'{pattern}' names more than the limit of {MAX_NODES:,} nodes")
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    try:
        return list(NodeSet(pattern, resolver=RESOLVER_NOGROUP))
    except NodeSetException as error:
        raise origin.error(f"'{pattern}' is not a valid range: {error}") from None


def expand_names(origin: Value) -> list[str]:
    names: dict[str, None] = {}
    for pattern in split_names(origin.text()):
        names |= dict.fromkeys(expand_name(pattern, origin))
        if len(names) > MAX_NODES:
            raise origin.error(f"names more than the limit of {MAX_NODES:,} nodes")
    if not names:
        raise origin.error("names no node")
    return list(names)


def _range_size(ranges: str) -> int:
    bounds = re.findall(r"(\d+)(?: *- *(\d+))?", ranges)
    return sum(abs(int(last[:30] or first[:30]) - int(first[:30])) + 1 for first, last in bounds)


def fold_names(names: Iterable[str]) -> str:
    """The shortest way to write these names, as Slurm and `--nodes` read it."""
    names = list(names)
    if len(names) < 2 or not all(_PLAIN.fullmatch(name) for name in names):
        return ",".join(names)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))


def fold_reasons(reasons: Mapping[str, str]) -> list[str]:
    """One message for each reason, headed by the nodes that share it."""
    by_reason: dict[str, list[str]] = {}
    for alias, reason in reasons.items():
        by_reason.setdefault(reason, []).append(alias)
    return [f"{fold_names(aliases)}: {reason}" for reason, aliases in by_reason.items()]
