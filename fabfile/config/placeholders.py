"""Compiles commands and texts that hold `{name}` into the form that common/command.py fills in.

In a shell command a placeholder becomes a reference to a shell variable. The shell does not read
the result of an expansion as syntax, so a value stays text whatever it holds.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..common.command import CommandSpec, shell_variable
from ..errors import suggest
from .shell_context import NOT_TEXT, Context, contexts_of
from .value import Value

NODE_NAMES = frozenset({"python", "node"})
"""Placeholders that exist in every command."""

_BRACES = re.compile(r"\{\{([^\W\d][\w.-]*)\}\}|\{([^\W\d][\w.-]*)\}")
_REFERENCES = {Context.BARE: '"${%s}"', Context.DOUBLE: "${%s}", Context.SINGLE: "'\"${%s}\"'"}


@dataclass(frozen=True)
class Command:
    spec: CommandSpec
    names: frozenset[str] = frozenset()


def as_text(value: Any) -> str:
    if type(value) is int:  # the usual case, and json is slow to start
        return str(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def literal_command(words: Sequence[str]) -> Command:
    return Command({"argv": [[word] for word in words]})


def compile_command(value: Value, known: Collection[str]) -> Command:
    if isinstance(value.data, list):
        words = [compile_text(_as_word(item), known) for item in value.items()]
        if not words:
            raise value.error("the command is empty")
        return Command({"argv": words}, frozenset(name for word in words for name in word[1::2]))
    return _compile_script(_as_word(value), known)


def compile_text(value: Value, known: Collection[str]) -> list[str]:
    """Literal text and names in turn, beginning and ending with text."""
    value = _as_word(value)
    text, parts, done = value.text(), [""], 0
    for match in _placeholders(value, known):
        parts[-1] += text[done : match.start()]
        if match[1]:
            parts[-1] += match[0][1:-1]
        else:
            parts += [match[2], ""]
        done = match.end()
    parts[-1] += text[done:]
    return parts


def _as_word(value: Value) -> Value:
    """YAML reads an unquoted `{name}` as a mapping; its author meant the placeholder."""
    if isinstance(value.data, dict) and [entry.data for entry in value.data.values()] == [None]:
        return Value(f"{{{next(iter(value.data))}}}", value.source, value.line, value.key)
    return value


def _compile_script(value: Value, known: Collection[str]) -> Command:
    text = value.text()
    if not text.strip():
        raise value.error("the command is empty")
    contexts = contexts_of(text)
    names: list[str] = []
    script, done = "", 0
    for match in _placeholders(value, known, contexts):
        script += text[done : match.start()]
        done = match.end()
        if match[1]:
            script += match[0][1:-1]
            continue
        context = contexts[match.start()]
        if context in NOT_TEXT:
            raise value.error(
                f"{match[0]} stands inside {context.value}, where the shell could run it. "
                f"Set a variable first (x={match[0]}; …) and use $x there."
            )
        if context is not Context.SINGLE and _is_escaped(script, len(script)):
            # That backslash was aimed at the brace, and must not hit the reference instead.
            script = script[:-1] if context is Context.BARE else script + "\\"
        if match[2] not in names:
            names.append(match[2])
        script += _REFERENCES[context] % shell_variable(names.index(match[2]))
    return Command({"sh": script + text[done:], "names": names}, frozenset(names))


def _is_escaped(text: str, at: int) -> bool:
    return (at - len(text[:at].rstrip("\\"))) % 2 == 1


def _placeholders(
    value: Value, known: Collection[str], contexts: list[Context] | None = None
) -> Iterator[re.Match[str]]:
    text = value.text()
    for match in _BRACES.finditer(text):
        name = match[2]
        if contexts and contexts[match.start()] is Context.COMMENT:
            continue
        if name and text[: match.start()].endswith("$"):
            continue
        if name and name not in known:
            if not name.isidentifier():
                continue
            raise value.error(
                f"unknown placeholder {{{name}}}. {suggest(name, known)} "
                f"For the braces themselves write {{{{{name}}}}}."
            )
        yield match
