"""Tells which braces in a text are placeholders, and which belong to the user's program."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..errors import suggest
from .fields import name_of, resembled_name
from .shell_context import Context
from .value import Value

_INSIDE = r"""([^{}\n"'`\\$]{1,500})"""
_BRACES = re.compile(rf"\{{\{{{_INSIDE}\}}\}}|\{{{_INSIDE}\}}")
_NAME = re.compile(r"[^\W\d][\w.-]*")
_DOTTED_OR_DASHED = re.compile(r"\w+[.-]\w")
_PYTHON_TEMPLATE = re.compile(
    r"""(?<![^\s(\[{,=+:*])(?:[fF][rR]?|[rR][fF])(?:("{3}|'{3})(?s:.*?)\1|(\\?["']).*?(?<!\\)\2)"""
    r"""|(?<=")[^"\n]*"(?=\.format\()|(?<=')[^'\n]*'(?=\.format\()"""
)


class Braces(NamedTuple):
    start: int
    end: int
    field: str
    is_escaped: bool
    """Written in doubled braces, which stand for single ones."""


class BraceFinder:
    """`contexts` is given for a shell script. The names in `on_node` have no value on the controller."""

    def __init__(
        self,
        value: Value,
        known: Collection[str],
        on_node: Collection[str],
        contexts: list[Context] | None = None,
    ) -> None:
        self._value = value
        self._text = value.text()
        self._known = known
        self._on_node = on_node
        self._contexts = contexts

    def __iter__(self) -> Iterator[Braces]:
        for braces in self._candidates():
            if braces.is_escaped:
                if _NAME.fullmatch(braces.field) or self._is_ours(braces):
                    yield braces
            elif self._is_ours(braces):
                self._check(braces.field)
                yield braces

    def near_misses(self) -> Iterator[tuple[str, str]]:
        """Fields that stay as they are, such as `{LR:.3f}`, each with the known name that it resembles."""
        for braces in self._candidates():
            if braces.is_escaped or self._is_ours(braces) or self._in_python_template(braces.start):
                continue
            if name := resembled_name(braces.field, self._known):
                yield braces.field, name

    def _candidates(self) -> Iterator[Braces]:
        for match in _BRACES.finditer(self._text):
            is_comment = self._contexts and self._contexts[match.start()] is Context.COMMENT
            is_variable = match[2] and self._text.endswith("$", 0, match.start())
            if not is_comment and not is_variable:
                yield Braces(match.start(), match.end(), match[1] or match[2], bool(match[1]))

    def _is_ours(self, braces: Braces) -> bool:
        """Whether it is a placeholder, or was meant as one."""
        field = braces.field
        if _NAME.fullmatch(field) and (field in self._known or field.isidentifier()):
            return True
        if re.fullmatch(r"[\d,.]+", field):  # a count in a regular expression, or the shell's {1..3}
            return False
        # Only a dotted or dashed near miss is refused. `{step:06d}` beside `n_step` may be the program's own.
        is_near = name_of(field, self._known) or (
            _DOTTED_OR_DASHED.match(field) and resembled_name(field, self._known)
        )
        return bool(is_near) and not self._in_python_template(braces.start)

    def _in_python_template(self, at: int) -> bool:
        """An inline script's own `f"{lr:.3f}"` reads the script's variable, even if a parameter has its name."""
        return any(
            start <= at < end
            and (not self._contexts or self._contexts[start] is self._contexts[at] is not Context.BARE)
            for start, end in self._python_templates
        )

    @functools.cached_property
    def _python_templates(self) -> list[tuple[int, int]]:
        return [match.span() for match in _PYTHON_TEMPLATE.finditer(self._text)]

    def _check(self, field: str) -> None:
        name = name_of(field, self._known)
        if name is None:
            near = resembled_name(field, self._known)
            advice = f"Did you mean '{near}'?" if near else suggest(field, self._known)
            problem = f"unknown placeholder {{{field}}}. {advice}"
        elif name != field and name in self._on_node:
            problem = f"{{{field}}} cannot be worked out, because only the node knows {{{name}}}."
        else:
            return
        raise self._value.error(f"{problem} For the braces themselves write {{{{{field}}}}}.")
