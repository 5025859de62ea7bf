"""Reads other tools' lists of machines, for `init --from`."""

import re
import shlex
from pathlib import Path
from typing import Any

from ..config.text import read_text
from ..config.value import Value
from ..errors import InputError, Say
from .names import MAX_NODES, expand_name
from .node import MAX_SLOTS, split_destination, ssh_word

Nodes = dict[str, dict[str, Any]]
"""Keys of hosts.yaml by alias."""

_SETTINGS = {
    **dict.fromkeys(["slots", "cpu", "count"], "slots"),
    **dict.fromkeys(["max_slots", "max-slots"], "max_slots"),
    **dict.fromkeys(["ansible_host", "ansible_ssh_host"], "host"),
    **dict.fromkeys(["ansible_user", "ansible_ssh_user"], "user"),
    **dict.fromkeys(["port", "ansible_port", "ansible_ssh_port"], "port"),
    **dict.fromkeys(["ansible_ssh_private_key_file", "ansible_private_key_file"], "identity"),
    "ansible_python_interpreter": "python",
    "ansible_connection": "connection",
}
_SSH_FLAGS = {"-p": "port", "-l": "user", "-i": "identity"}


def read_hostfile(path: Path, say: Say) -> Nodes:
    lines = [
        Value(text, str(path), number)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if (text := line.strip()) and text[0] not in "#;"
    ]
    is_ansible = any(
        re.match(r"\[[^\]]*\]\s*(#.*)?$|.*\bansible_|\S*\[\w+:\w+\]", line.data) for line in lines
    )
    nodes = _read_ansible(lines) if is_ansible else _read_logins(lines, say)
    if not nodes:
        raise InputError(f"{path}: lists no machine")
    if len(nodes) > MAX_NODES:
        raise InputError(f"{path}: more than the limit of {MAX_NODES:,} nodes")
    return nodes


def _words(line: Value) -> list[str]:
    try:
        return shlex.split(re.sub(r"\s*=\s*", "=", line.data), comments=True)
    except ValueError as error:
        raise line.error(str(error)) from None


def _part(line: Value, key: str, text: str) -> Value:
    return Value(text, line.source, line.line, key)


def _typed(line: Value, texts: dict[str, str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, text in texts.items():
        value = _part(line, key, text)
        if key in ("slots", "max_slots"):
            keys["slots"] = (
                value.integer(1, MAX_SLOTS) if key == "slots" or "slots" not in keys else keys["slots"]
            )
        elif key == "connection":
            keys |= {"local": True} if text == "local" else {}
        elif key != "python" or not text.startswith("auto"):
            keys[key] = (
                value.port() if key == "port" else ssh_word(value) if key in ("host", "user") else text
            )
    return keys


def _assignments(words: list[str]) -> dict[str, str]:
    pairs = (word.partition("=") for word in words)
    return {_SETTINGS[key.lower()]: text for key, _, text in pairs if key.lower() in _SETTINGS}


def _destination(text: str) -> dict[str, str]:
    return {
        key: part for key, part in zip(("user", "host", "port"), split_destination(text), strict=True) if part
    }


def _read_logins(lines: list[Value], say: Say) -> Nodes:
    """OpenMPI and DeepSpeed (`host slots=4`), and GNU parallel (`@tag/4/ssh -p 22 user@host`)."""
    nodes: Nodes = {}
    for line in lines:
        prefix = re.match(r"(?:@([\w+@-]+)/)?(?:(\d+)/)?", line.data)
        assert prefix
        words = _words(_part(line, "", line.data[prefix.end() :]))
        texts = _assignments(words) | ({"slots": prefix[2]} if prefix[2] else {})
        login = [word for word in words if not re.match(r"[\w-]+=", word)]
        if not login or (len(login) > 1 and Path(login[0]).name != "ssh"):
            raise line.error("expected a host with slots=N, or a login such as 4/user@host")
        options = re.findall(r"(-\w)\0?([^\0-][^\0]*)?", "\0".join(login[1:-1]))
        texts |= {_SSH_FLAGS[flag]: text for flag, text in options if flag in _SSH_FLAGS}
        if others := [flag for flag, _ in options if flag not in _SSH_FLAGS]:
            say(f"{line.place}: ssh's {', '.join(others)} is not carried over. Put it in your ssh config.")
        texts |= {"host": "localhost"} if login[-1] == ":" else _destination(login[-1])
        keys = _typed(line, texts) | ({"tags": re.findall(r"[\w-]+", prefix[1])} if prefix[1] else {})
        if login[-1] in (":", "localhost") and "port" not in keys:
            keys["local"] = True
        _add_login(nodes, keys)
    return nodes


def _add_login(nodes: Nodes, keys: dict[str, Any]) -> None:
    alias = name = re.sub(r"[^\w.+-]+", "-", keys["host"]).strip("-")
    if name == keys["host"]:
        del keys["host"]
    copies = 1
    while alias in nodes:
        known = nodes[alias]
        if all(known.get(key) == keys.get(key) for key in ("user", "port")):
            known["slots"] = known.get("slots", 1) + keys.get("slots", 1)  # as OpenMPI counts repeated lines
            return
        copies += 1
        alias = f"{name}-{copies}"
        keys.setdefault("host", name)
    nodes[alias] = keys


def _read_ansible(lines: list[Value]) -> Nodes:
    nodes: Nodes = {}
    members: dict[str, list[str]] = {}
    children: dict[str, list[str]] = {}
    shared: dict[str, dict[str, Any]] = {}
    group, kind = "ungrouped", ""
    for line in lines:
        words = _words(line)
        if header := re.fullmatch(r"\[([^:\]]+)(?::(vars|children))?\]", words[0], re.I):
            group, kind = header[1], (header[2] or "").lower()
        elif kind == "vars":
            shared.setdefault(group, {}).update(_typed(line, _assignments(words)))
        elif kind == "children":
            children.setdefault(group, []).append(words[0])
        else:
            texts = _destination(re.sub(r"\[(\d+):(\d+)\]", r"[\1-\2]", words[0]))
            for alias in expand_name(texts.pop("host", ""), line):
                nodes.setdefault(alias, {}).update(_typed(line, texts | _assignments(words[1:])))
                members.setdefault(group, []).append(alias)
    for alias, keys in nodes.items():
        groups = [name for name, aliases in members.items() if alias in aliases]
        for name in groups:  # grows as parents are found, nearest first
            groups += [parent for parent, below in children.items() if name in below and parent not in groups]
        for name in [*groups, "all"]:
            keys |= shared.get(name, {}) | keys
        if tags := [name for name in groups if name not in ("all", "ungrouped")]:
            keys["tags"] = tags
    return nodes
