"""Reads other tools' lists of machines, for `init --from`. What is not taken is said."""

import re
from pathlib import Path

from ..config.loader import load_yaml
from ..config.text import read_text
from ..config.value import Value
from ..errors import InputError, Say
from .ansible_files import read_ini, read_tree
from .imported import Nodes, Notes
from .login_lists import read_logins

_YAML = re.compile(r"---|%YAML|\{|- |[^\s:=/]+:(\s*(#.*)?$|\s+[^\s\d])")
_ANSIBLE_INI = re.compile(r"\[[^\]]*\]\s*([#;].*)?$|[^#]*\bansible_\w+\s*=|\S*\[\w*:\w+(:\d+)?\]", re.I)


def read_hostfile(path: Path, say: Say) -> Nodes:
    lines = [
        Value(text, str(path), number)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if (text := line.strip()) and text[0] not in "#;"
    ]
    notes = Notes(path)
    try:
        if lines and _YAML.match(lines[0].data):
            nodes = read_tree(load_yaml(path, any_tag=True), notes).nodes()
        elif any(_ANSIBLE_INI.match(line.data) for line in lines):
            nodes = read_ini(lines, notes).nodes()
        else:
            nodes = read_logins(lines, notes)
    except RecursionError:
        raise InputError(f"{path}: its groups or variables are nested too deeply") from None
    for message in notes.messages():
        say(message)
    if not nodes:
        raise InputError(f"{path}: lists no machine")
    return nodes
