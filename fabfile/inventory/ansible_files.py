"""The forms of an Ansible inventory: INI, YAML, and the JSON that `ansible-inventory --list` prints."""

import itertools
import math
import re
import string
from collections.abc import Sequence

from ..config.value import Value
from .ansible_groups import Groups
from .imported import Notes, check_count, destination, part, words_of
from .names import MAX_NODES, expand_name

_SECTION = re.compile(r"\[([^:\]\s]+)(?::(hosts|vars|children))?\]\s*(?:[#;].*)?", re.I)
_RANGE = re.compile(r"\[(\w*:\w+(?::\d+)?)\]")


def read_ini(lines: list[Value], notes: Notes) -> Groups:
    groups = Groups(notes)
    group, kind = "ungrouped", "hosts"
    for line in lines:
        if section := _SECTION.fullmatch(line.data):
            group, kind = section[1], (section[2] or "hosts").lower()
            if kind != "vars":
                groups.define(group)
        elif re.fullmatch(r"\[[^\]]*\]", line.data):
            raise line.error("expected [GROUP], [GROUP:vars] or [GROUP:children]")
        elif kind == "vars":
            groups.set_variables(group, _assignment(line, line.text()))
        elif kind == "children":
            groups.add_child(group, words_of(line)[0])
        else:
            pattern, *words = words_of(line)
            variables = {name: value for word in words for name, value in _assignment(line, word).items()}
            _add_hosts(groups, group, part(line, pattern), variables)
    return groups


def _assignment(line: Value, text: str) -> dict[str, Value]:
    name, equals, value = (piece.strip() for piece in text.partition("="))
    if not equals:
        raise line.error(
            "expected NAME=VALUE. On a host's line, put quotes around a value that holds a space."
        )
    if quoted := re.fullmatch(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1\s*(?:#.*)?""", value):
        return {name: part(line, re.sub(r"""\\(["'\\])""", r"\1", quoted[2]), name)}
    return {name: part(line, re.sub(r"\s+#.*", "", value), name)}


def read_tree(document: Value, notes: Notes) -> Groups:
    groups = Groups(notes)
    entries = dict(document.entries())
    if "plugin" in entries and isinstance(entries["plugin"].data, str):
        raise document.error(
            "this configures an inventory plugin. Save what `ansible-inventory --list` prints, and import that."
        )
    meta = entries.pop("_meta", None)
    groups.is_complete = meta is not None
    for name, definition in entries.items():
        _read_group(groups, name, definition)
    if meta:
        for host, variables in meta.section(["hostvars"], others=True).or_blank("hostvars").entries().items():
            _add_hosts(groups, "all", part(variables, host), variables.entries())
    return groups


def _read_group(groups: Groups, name: str, definition: Value) -> None:
    if definition.data is not None and not isinstance(definition.data, dict):
        raise definition.error("expected an Ansible group, with hosts, children or vars")
    groups.define(name)
    for key, value in definition.entries().items():
        if key.strip().lower() == "vars":
            groups.set_variables(name, value.entries())
        elif key.strip().lower() == "children":
            for child, below in _members(value).items():
                _read_group(groups, child, below)
                groups.add_child(name, child)
        elif key.strip().lower() == "hosts":
            for pattern, variables in _members(value).items():
                _add_hosts(groups, name, part(variables, pattern), variables.entries())
        else:
            groups.notes.add(f"{value.key} is not taken: a group has only hosts, children and vars.")


def _members(listing: Value) -> dict[str, Value]:
    if isinstance(listing.data, dict):
        return listing.entries()
    return {item.text(): Value(None, item.source, item.line, item.key) for item in listing.items()}


def _add_hosts(groups: Groups, group: str, pattern: Value, variables: dict[str, Value]) -> None:
    for text in _expand(pattern):
        login = destination(text)
        name = login.pop("host", "")
        implied = {f"ansible_{key}": part(pattern, piece) for key, piece in login.items()}
        for host in expand_name(name, pattern) if "[" in name else [name]:
            groups.add_host(group, part(pattern, host), implied, variables)


def _expand(pattern: Value) -> list[str]:
    """Ranges such as `[01:10]`, `[a:c]` and `[1:9:2]` include both ends."""
    pieces = _RANGE.split(pattern.text())
    choices = [_range(piece, pattern) if at % 2 else [piece] for at, piece in enumerate(pieces)]
    check_count(math.prod(map(len, choices)), pattern)
    return ["".join(combination) for combination in itertools.product(*choices)]


def _range(bounds: str, pattern: Value) -> Sequence[str]:
    first, last, step = [*bounds.split(":"), "1"][:3]
    found: Sequence[str] = []
    if re.fullmatch(r"[A-Za-z]:[A-Za-z](:0*[1-9][0-9]{0,8})?", bounds):
        letters = string.ascii_letters
        found = letters[letters.index(first) : letters.index(last) + 1 : int(step)]
    elif re.fullmatch(r"[0-9]{0,18}:[0-9]{1,18}(:0*[1-9][0-9]{0,8})?", bounds):
        width = len(first) if first.startswith("0") else 0
        numbers = range(int(first or 0), int(last) + 1, int(step))
        found = [str(number).zfill(width) for number in numbers[: MAX_NODES + 1]]
    if not found:
        raise pattern.error(f"[{bounds}] is not a range such as [01:10], [a:c] or [1:9:2]")
    return found
