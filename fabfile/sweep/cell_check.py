"""Finds the cells whose values do not fit a sweep's command, variables or name, before any cell starts."""

import re
from collections.abc import Collection, Mapping

from ..common.command import CommandSpec
from ..config.command_size import fields_of, size_problem
from ..config.fields import MAX_FORMAT_WIDTH, FieldError, is_optional, name_of
from ..config.limits import MAX_ARGUMENT_BYTES, byte_length
from ..config.value import Value
from .cells import MAX_NAME_BYTES, Cell

_UNPASSABLE = re.compile("[\0\ud800-\udfff]")


class FieldCheck:
    """For the fields of one key. An ordinary cell costs almost nothing, since a sweep may have a million."""

    def __init__(
        self, origin: Value, fields: Collection[str], params: Collection[str], known: Collection[str]
    ) -> None:
        self._origin = origin
        self._fields = fields
        self._param_count = len(params)
        self._derived = [text for text in fields if text not in known]
        needed = {name_of(text, known) for text in fields if not is_optional(text, known)}
        self._required = sorted(needed.intersection(params), key=str)

    def __call__(self, cell: Cell, as_json: str) -> None:
        """`as_json` is the cell's parameters as ASCII JSON, where the characters to refuse are escaped."""
        if len(cell.params) < self._param_count:
            for name in self._required:
                if name not in cell.params:
                    raise self._origin.error(
                        f"uses {{{name}}}, which cell {cell.index} does not set. Give it a default in params."
                    )
        for text in self._fields if "\\u0000" in as_json or "\\ud" in as_json else self._derived:
            try:
                value = cell.value(text)
            except FieldError as error:
                raise self._origin.error(f"{{{text}}} of cell {cell.index}: {error}") from None
            if _UNPASSABLE.search(value):
                raise self._origin.error(
                    f"{{{text}}} of cell {cell.index} holds a character that no command can be given"
                )


class SizeCheck:
    """Measures a cell's command only if its parameters are long enough to matter."""

    def __init__(
        self, origin: Value, spec: CommandSpec, env: Mapping[str, list[str]], fields: Collection[str]
    ) -> None:
        self._origin = origin
        self._spec = spec
        self._env = env
        self._fields = fields
        uses = len(fields_of(spec)) + sum(len(parts) // 2 for parts in env.values())
        room = MAX_ARGUMENT_BYTES - byte_length(repr((spec, env)))
        # Quoting makes four bytes of one at most, and a format or a built-in adds a bounded amount.
        self._harmless_size = (room // max(uses, 1) - 2 * MAX_FORMAT_WIDTH) // 4

    def __call__(self, cell: Cell, as_json: str) -> None:
        if len(as_json) <= self._harmless_size:
            return
        values = {text: cell.value(text) for text in self._fields}
        if "name" in values and "name" not in cell.params:
            values["name"] = values["name"][:MAX_NAME_BYTES]
        if problem := size_problem(self._spec, self._env, values):
            raise self._origin.error(f"cell {cell.index}: {problem}")
