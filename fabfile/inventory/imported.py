"""What the readers of other tools' lists share: words, ssh's options, and notes on what was left out."""

import getopt
import re
import shlex
from pathlib import Path
from typing import Any

from ..config.value import Value
from .names import MAX_NODES, fold_names
from .node import MAX_SLOTS, jump_hosts, split_destination, ssh_word

Nodes = dict[str, dict[str, Any]]
"""Keys of hosts.yaml by alias."""

_SSH_FLAGS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_SSH_OPTIONS = {
    **dict.fromkeys(["-p", "port"], "port"),
    **dict.fromkeys(["-l", "user"], "user"),
    **dict.fromkeys(["-i", "identityfile"], "identity"),
    **dict.fromkeys(["-J", "proxyjump"], "proxy_jump"),
    "hostname": "host",
}
_TYPES: dict[str, Any] = {
    "host": ssh_word,
    "user": ssh_word,
    "port": Value.port,
    "proxy_jump": jump_hosts,
    "slots": lambda value: value.integer(1, MAX_SLOTS),
}


class Notes:
    """Collects remarks, so that each is said once with its nodes. They name keys, since a value may be secret."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._nodes: dict[str, dict[str, None]] = {}

    def add(self, remark: str, *names: str) -> None:
        self._nodes.setdefault(remark, {}).update(dict.fromkeys(names))

    def messages(self) -> list[str]:
        return [
            f"{self.path}: {fold_names(names) + ': ' if names else ''}{remark}"
            for remark, names in self._nodes.items()
        ]


def part(origin: Value, text: str, key: str = "") -> Value:
    return Value(text, origin.source, origin.line, key or origin.key)


def words_of(line: Value) -> list[str]:
    """As a shell splits them, except that `slots = 2` is one word."""
    try:
        found = shlex.split(line.text(), comments=True)
    except ValueError as error:
        raise line.error(str(error).lower()) from None
    words: list[str] = []
    for word in found:
        is_value = bool(words) and re.fullmatch(r"[\w-]+=", words[-1]) and "=" not in word
        if words and (is_value or word.startswith("=")):
            words[-1] += word
        else:
            words.append(word)
    return words


def destination(text: str) -> dict[str, str]:
    pieces = zip(("user", "host", "port"), split_destination(text), strict=True)
    return {key: piece for key, piece in pieces if piece}


def typed(texts: dict[str, str], origin: Value) -> dict[str, Any]:
    """Checks keys of hosts.yaml as that file's reader will."""
    return {key: _TYPES.get(key, Value.text)(part(origin, text, key)) for key, text in texts.items()}


def alias_for(host: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", host).strip(".+-") or "node"


def check_count(count: int, origin: Value) -> None:
    if count > MAX_NODES:
        raise origin.error(f"more than the limit of {MAX_NODES:,} nodes")


def read_ssh_options(words: list[str], origin: Value, notes: Notes, name: str) -> dict[str, str]:
    """The keys of hosts.yaml that ssh's options set for the node `name`. As in ssh, the first value counts."""
    try:
        options, rest = getopt.getopt(words, _SSH_FLAGS)
    except getopt.GetoptError as error:
        raise origin.error(f"ssh's {error}") from None
    if rest:
        raise origin.error("ssh is given a word that is neither an option nor its value")
    texts: dict[str, str] = {}
    for option, text in options:
        if option == "-o":
            option, text = [*re.split(r"[\s=]+", text.strip(), maxsplit=1), ""][:2]
            text = re.sub(r'^"(.*)"$', r"\1", text)
        if option.lower() == "proxycommand" and (jump := _jump_host_of(text)):
            texts.setdefault("proxy_jump", jump)
        elif key := _SSH_OPTIONS.get(option if option.startswith("-") else option.lower()):
            texts.setdefault(key, text)
        else:
            notes.add(f"ssh's {option} is not carried over. Put it in your ssh config.", name)
    return texts


def _jump_host_of(command: str) -> str | None:
    """`ssh -W %h:%p gate` is the older way to write a ProxyJump."""
    try:
        program, *words = shlex.split(command)
        pairs, hosts = getopt.gnu_getopt(words, "qW:p:l:")
    except (ValueError, getopt.GetoptError):
        return None
    options = dict(pairs)
    if Path(program).name != "ssh" or options.get("-W") not in ("%h:%p", "[%h]:%p") or len(hosts) != 1:
        return None
    if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", hosts[0]) or ("-l" in options and "@" in hosts[0]):
        return None
    user, port = options.get("-l"), options.get("-p")
    return (f"{user}@" if user else "") + hosts[0] + (f":{port}" if port else "")
