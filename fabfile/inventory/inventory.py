"""hosts.yaml: the nodes, how to log in to them, and the project that they run."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.loader import load_yaml
from ..config.placeholders import NODE_NAMES, Command, compile_command
from ..config.value import Section, Value
from ..errors import InputError, suggest
from .names import MAX_NODES, expand_name, split_names
from .node import NODE_KEYS, Node, existing_file, read_node, split_destination, ssh_word

FILE_NAME = "hosts.yaml"
_KEYS = ("defaults", "nodes", "ssh", "project", "sweep", "bench", "bootstrap", "slurm")
_SSH_KEYS = ("config", "identity", "connect_timeout", "persist", "multiplex", "forward_agent")
_PROJECT_KEYS = ("root", "name", "exclude", "include", "setup", "env", "local_python")


@dataclass(frozen=True)
class SshSettings:
    config: str | None = None
    identity: str | None = None
    connect_timeout: float = 10
    persist: float = 60
    multiplex: bool = True
    options: tuple[str, ...] = ()
    """Further `-o` options, for tasks that must be stricter than the user's own settings."""


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    exclude: list[str]
    include: list[str]
    setup: Command | None
    env: dict[str, str]
    local_python: str

    @property
    def results(self) -> Path:
        return self.root / "results"

    def relative(self, path: Path) -> str | None:
        """Its path in the project, if it lies there. A link counts where it stands, not where it leads."""
        path = path.parent.resolve() / path.name
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else None


class Inventory:
    def __init__(self, path: Path | None) -> None:
        """Without a file there are no nodes, and the current folder is the project."""
        self.path = path
        self._folder = path.parent.resolve() if path else Path.cwd()
        document = load_yaml(path, _shortest(path)) if path else Value(None, FILE_NAME)
        self.keys = document.section(_KEYS)
        self.ssh = self._read_ssh(self.keys.or_blank("ssh").section(_SSH_KEYS))
        self.project = self._read_project(self.keys.or_blank("project").section(_PROJECT_KEYS))
        self._defaults = self.keys.or_blank("defaults").section(NODE_KEYS)
        self._node("defaults", self._defaults)
        self.nodes = self._read_nodes(self.keys.or_blank("nodes"))

    def select(self, expression: Value | None, *, strangers: bool = False) -> list[Node]:
        """The nodes that `--nodes` names, or all. With `strangers`, other names are SSH destinations."""
        if expression is None:
            enabled = [node for node in self.nodes.values() if node.enabled]
            if self.path is None:
                raise InputError(
                    f"there is no {FILE_NAME} here or in a folder above. Write one with the task 'init', "
                    "or name one with --inventory."
                )
            if not enabled:
                raise self.keys.or_blank("nodes").error("lists no enabled node")
            return enabled
        chosen: dict[str, Node] = {}
        for term in split_names(expression.text()):
            chosen |= {node.alias: node for node in self._matching(term, expression, strangers)}
            if len(chosen) > MAX_NODES:
                raise expression.error(f"names more than the limit of {MAX_NODES:,} nodes")
        if not chosen:
            raise expression.error("names no node")
        return list(chosen.values())

    def chosen(self, choice: Mapping[str, Any]) -> list[Node]:
        """By what `--nodes` or `-H` said: `nodes`, and whether `strangers` are allowed."""
        expression, strangers = choice.get("nodes"), bool(choice.get("strangers"))
        origin = None if expression is None else Value(expression, "-H" if strangers else "--nodes")
        return self.select(origin, strangers=strangers)

    def _matching(self, term: str, origin: Value, strangers: bool) -> list[Node]:
        if term.startswith("@"):
            tagged = [node for node in self.nodes.values() if node.enabled and term[1:] in node.tags]
            if not tagged:
                tags = {tag for node in self.nodes.values() if node.enabled for tag in node.tags}
                raise origin.error(f"no enabled node has the tag '{term[1:]}'. {suggest(term[1:], tags)}")
            return tagged
        names = [term] if strangers and {"@", ":"} & set(term) else expand_name(term, origin)
        find = self.find_or_assume if strangers else self.find
        return [find(name, origin) for name in names]

    def find(self, alias: str, origin: Value) -> Node:
        if self.path is None:
            self.select(None)
        if alias not in self.nodes:
            raise origin.error(f"{FILE_NAME} has no node '{alias}'. {suggest(alias, self.nodes)}")
        if not self.nodes[alias].enabled:
            raise origin.error(f"the node '{alias}' is switched off (enabled: false) in {FILE_NAME}")
        return self.nodes[alias]

    def find_or_assume(self, name: str, origin: Value) -> Node:
        """The node of that alias; else the name is an ordinary SSH destination with one slot."""
        if name in self.nodes:
            return self.find(name, origin)
        user, host, port = split_destination(name)
        shared = self._node(name, self._defaults)

        def part(text: str) -> Value:
            return Value(text, origin.source, origin.line, origin.key)

        return Node(
            alias=name,
            host=ssh_word(part(host)),
            user=ssh_word(part(user)) if user else shared.user,
            port=part(port).port() if port else shared.port,
            identity=shared.identity,
            workdir=shared.workdir,
            python=shared.python,
            env=shared.env,
        )

    def _node(self, alias: str, keys: Section) -> Node:
        node = read_node(alias, keys, self._folder, f"~/fabfleet/{self.project.name}")
        return replace(node, env=self.project.env | node.env)

    def _read_nodes(self, listing: Value) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        for pattern, origin, keys in _node_entries(listing):
            for alias in expand_name(pattern, origin):
                if alias in nodes:
                    raise origin.error(f"the node '{alias}' is listed twice")
                nodes[alias] = self._node(alias, keys.over(self._defaults, merge=["env"]))
            if len(nodes) > MAX_NODES:
                raise origin.error(f"more than the limit of {MAX_NODES:,} nodes")
        return nodes

    def _read_ssh(self, keys: Section) -> SshSettings:
        return SshSettings(
            config=keys.optional("config", lambda value: existing_file(value, self._folder)),
            identity=keys.optional("identity", lambda value: existing_file(value, self._folder)),
            connect_timeout=keys.read("connect_timeout", Value.seconds, SshSettings.connect_timeout),
            persist=keys.read("persist", lambda value: value.seconds(allow_zero=True), SshSettings.persist),
            multiplex=keys.read("multiplex", Value.switch, True),
            options=() if keys.read("forward_agent", Value.switch, True) else ("ForwardAgent=no",),
        )

    def _read_project(self, keys: Section) -> Project:
        root = (self._folder / Path(keys.read("root", Value.text, ".")).expanduser()).resolve()
        if not root.is_dir():
            raise keys["root"].error(f"there is no folder {root}")
        return Project(
            root=root,
            name=keys.read("name", Value.inner_path, root.name or "project"),
            exclude=keys.read("exclude", Value.texts, []),
            include=keys.read("include", Value.texts, []),
            setup=keys.optional("setup", lambda value: compile_command(value, NODE_NAMES)),
            env=keys.read("env", Value.env, {}),
            local_python=os.path.expanduser(keys.read("local_python", Value.text, "python3")),
        )


def _node_entries(listing: Value) -> Iterator[tuple[str, Value, Section]]:
    if isinstance(listing.data, list):
        for entry in listing.items():
            if isinstance(entry.data, dict):
                keys = entry.section(("alias", *NODE_KEYS))
                yield keys.required("alias").text().strip(), entry, keys
            elif entry.text().strip():
                yield entry.text().strip(), entry, Section(entry)
        return
    for pattern, entry in listing.entries().items():
        if entry.data is None or isinstance(entry.data, dict):
            keys = entry.section(NODE_KEYS)
        else:
            keys = Section(entry)
            keys["slots"] = entry
        yield pattern.strip(), entry, keys


def _shortest(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


def find_inventory(given: str | None) -> Inventory:
    given = given or os.environ.get("FABFLEET_HOSTS")
    if given:
        return Inventory(Path(given).expanduser())
    candidates = (folder / FILE_NAME for folder in (Path.cwd(), *Path.cwd().parents))
    return Inventory(next((path for path in candidates if path.is_file()), None))
