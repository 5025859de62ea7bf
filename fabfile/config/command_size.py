"""Whether a node's system will start a command of this size."""

from collections.abc import Iterator, Mapping

from ..common.command import CommandSpec, fill_command, fill_text
from .limits import MAX_ARGUMENT_BYTES, MAX_COMMAND_BYTES, byte_length, too_long

_PATH_ON_A_NODE = "x" * 200
"""Stands in for a value that only the node knows."""


def fields_of(spec: CommandSpec) -> list[str]:
    return [field for word in spec["argv"] for field in word[1::2]] if "argv" in spec else spec["names"]


def size_problem(spec: CommandSpec, env: Mapping[str, list[str]], values: Mapping[str, str]) -> str | None:
    """Names what is too long, and its longest value. `env` holds compiled texts."""
    everything = [*fields_of(spec), *(field for parts in env.values() for field in parts[1::2])]
    total = 0
    for what, text, fields in _strings(spec, env, dict.fromkeys(everything, _PATH_ON_A_NODE) | dict(values)):
        total += (size := byte_length(text)) + 1
        if size > MAX_ARGUMENT_BYTES:
            return too_long(what + _longest(fields, values), size)
    if total > MAX_COMMAND_BYTES:
        return too_long("the whole command" + _longest(everything, values), total, MAX_COMMAND_BYTES)
    return None


def _strings(
    spec: CommandSpec, env: Mapping[str, list[str]], values: Mapping[str, str]
) -> Iterator[tuple[str, str, list[str]]]:
    if "argv" in spec:
        for number, word in enumerate(spec["argv"]):
            yield f"argument {number}", fill_text(word, values), word[1::2]
    else:
        yield "the command", fill_command(spec, values)[-1], spec["names"]
    for name, parts in env.items():
        yield f"the variable {name}", f"{name}={fill_text(parts, values)}", parts[1::2]


def _longest(fields: list[str], values: Mapping[str, str]) -> str:
    sizes = {field: byte_length(values[field]) for field in fields if field in values}
    if not sizes:
        return ""
    field = max(sizes, key=sizes.__getitem__)
    return f", where {{{field}}} has {sizes[field]:,} bytes,"
