"""The inventory of a job's members that `--write-hosts` asks for."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..config.text import read_text
from ..config.value import Value
from ..errors import InputError, Say
from ..inventory.inventory import Inventory, SshSettings
from .members import Member

FORMAT = 1


class HostsFile:
    """Is made before any node is contacted, so that a path that will not do is refused first."""

    def __init__(self, flag: Value, job: str) -> None:
        self._name = flag.text()
        self._path = Path(self._name).expanduser().absolute()
        self._heading = f"# The rented nodes of job {job}"
        if os.path.lexists(self._path):
            if not self._is_ours():
                raise flag.error(
                    f"{self._name} exists already, and is not this job's. Nothing is overwritten."
                )
        elif not (self._path.parent.is_dir() and os.access(self._path.parent, os.W_OK)):
            raise flag.error(f"there is no folder {self._path.parent} that you can write to")

    def _is_ours(self) -> bool:
        try:
            return self._path.is_file() and self._heading in read_text(self._path)
        except InputError:
            return False

    def write(
        self, members: list[Member], inventory: Inventory, ssh: SshSettings, manifest: Path | None, say: Say
    ) -> None:
        document = {
            "ssh": _ssh(inventory, ssh),
            "defaults": {} if members[0].node.python == "python3" else {"python": members[0].node.python},
            "nodes": {member.node.alias: _node(member) for member in members},
            "project": self._project(inventory, manifest),
            **{name: inventory.keys.get(name) for name in ("sweep", "bootstrap")},
        }
        events = _events({name: section for name, section in document.items() if section})
        stream = [yaml.StreamStartEvent(), yaml.DocumentStartEvent(), *events, yaml.DocumentEndEvent()]
        body = yaml.emit([*stream, yaml.StreamEndEvent()], allow_unicode=True, width=200)
        text = f"{self._heading} (format {FORMAT})\n{body}"
        try:
            with self._path.open("x", encoding="utf-8") as file:
                file.write(text)
            say(f"Wrote {self._name}. Use it as in: status --inventory {self._name}")
        except FileExistsError:
            if read_text(self._path) != text:
                say(f"Kept {self._name} as it is. For today's members, remove it and run this again.")

    def _project(self, inventory: Inventory, manifest: Path | None) -> dict[str, Any]:
        """The same project, so that what the user keeps from their own nodes is kept from rented ones."""
        root = self._path.parent.resolve() if inventory.is_empty else inventory.project.root
        keys: dict[str, Any] = _own_keys(inventory, "project")
        keys.pop("root", None)
        if root != self._path.parent.resolve():
            keys["root"] = str(root)
        if manifest and manifest.resolve().is_relative_to(root):  # it holds the token
            pattern = re.sub(r"[][*?\\ ]", r"\\\g<0>", f"/{manifest.resolve().relative_to(root)}")
            keys["exclude"] = [*(old for old in inventory.project.exclude if old != pattern), pattern]
        return keys


def _own_keys(inventory: Inventory, section: str) -> dict[str, Value]:
    return {key.strip().lower(): value for key, value in inventory.keys.or_blank(section).entries().items()}


def _ssh(inventory: Inventory, ssh: SshSettings) -> dict[str, Any]:
    paths = {"config": ssh.config, "identity": ssh.identity}
    given = {key: path for key, path in paths.items() if path}
    return {**_own_keys(inventory, "ssh"), **given, "forward_agent": False}


def _node(member: Member) -> dict[str, Any]:
    user, host, port = member.destination
    gpus = list(range(len(member.gpus)))
    keys = {"host": host, "user": user, "port": port, "slots": len(gpus) or 1, "gpus": gpus}
    return {key: value for key, value in keys.items() if value}


def _events(data: Any) -> Iterator[yaml.Event]:
    """Copied settings keep their spelling, which `yaml.dump` would change (`1.10`, `"1e-3"`)."""
    typed = data.typed if isinstance(data, Value) else None
    data = data.data if isinstance(data, Value) else data
    if isinstance(data, dict):
        yield yaml.MappingStartEvent(None, None, True)
        for key, item in data.items():
            yield yaml.ScalarEvent(None, None, (True, True), key)
            yield from _events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(data, list):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=True)
        for item in data:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    elif isinstance(data, str):
        yield yaml.ScalarEvent(None, None, (True, True), data, style='"')
    else:
        yield yaml.ScalarEvent(
            None, None, (True, True), "null" if data is None else typed or str(data).lower()
        )
