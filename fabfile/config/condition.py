"""The conditions of `--where`, such as `n >= 100 and method == "fast"`."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..errors import suggest
from .value import Value

Resolve = Callable[[str], str | None]
"""Finds the key that a typed name stands for."""

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "min": min, "max": max, "len": len, "round": round}
_SYNTAX = (
    *(ast.BoolOp, ast.boolop, ast.Compare, ast.cmpop, ast.BinOp, ast.UnaryOp, ast.Not, ast.USub, ast.UAdd),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
    *(ast.Call, ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Subscript),
)


class Condition:
    def __init__(self, given: Value, resolve: Resolve, known: Collection[str]) -> None:
        """`known` are the names to suggest. A name that is no Python word goes in backticks."""
        from simpleeval import DEFAULT_OPERATORS, EvalWithCompoundTypes

        self._given, self._resolve, self._known = given, resolve, known
        self.keys: list[str] = []
        self._quoted: list[str] = []
        try:
            self._tree = self._with_keys(
                ast.parse(self._without_backticks(given.text().strip()), mode="eval").body
            )
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            hint = " Compare with ==." if "=" in given.text() else ""
            raise given.error(
                f"'{given.text()}' is not a condition such as: n >= 100 and method == 'a'.{hint}"
            ) from None
        if not all(isinstance(node, _SYNTAX) for node in ast.walk(self._tree)):
            raise given.error("only comparisons, arithmetic, and, or, not and in are allowed")
        self._evaluator = EvalWithCompoundTypes(DEFAULT_OPERATORS | {ast.Pow: math.pow}, dict(_FUNCTIONS))
        self._verdicts: dict[str, bool | None] = {}

    def _without_backticks(self, text: str) -> str:
        def replace(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0]
            self._quoted.append(match[1])
            return f"_quoted{len(self._quoted) - 1}"

        return re.sub(r"""'[^']*'|"[^"]*"|`([^`]*)`""", replace, text)

    def _with_keys(self, node: Any) -> Any:
        """Replaces each name, dotted or not, by a variable that stands for its key."""
        if isinstance(node, ast.Name | ast.Attribute):
            return self._variable(ast.unparse(node))
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)) not in _FUNCTIONS:
            raise self._given.error(f"unknown function '{name}'. {suggest(name, _FUNCTIONS)}")
        for field, child in ast.iter_fields(node):
            if isinstance(child, list):
                setattr(node, field, [self._with_keys(each) for each in child])
            elif isinstance(child, ast.AST) and field != "func":
                setattr(node, field, self._with_keys(child))
        return node

    def _variable(self, name: str) -> ast.expr:
        name = {f"_quoted{at}": text for at, text in enumerate(self._quoted)}.get(name, name)
        key = self._resolve(name)
        if key is None and name.lower() in _WORDS:
            return ast.Constant(_WORDS[name.lower()])
        if key is None:
            raise self._given.error(
                f"unknown name '{name}'. {suggest(name, self._known)} Put text in quotes."
            )
        self.keys.append(key)
        return ast.Name(f"v{len(self.keys) - 1}", ast.Load())

    def __call__(self, row: Mapping[str, Any]) -> bool | None:
        """None if it is not met, and the row lacks one of its values or has NaN there."""
        values = [row.get(key) for key in self.keys]
        memo = repr(values)
        if memo not in self._verdicts:
            self._verdicts[memo] = self._evaluate(values)
        return self._verdicts[memo]

    def _evaluate(self, values: list[Any]) -> bool | None:
        from simpleeval import InvalidExpression

        is_incomplete = any(value is None or value != value for value in values)
        # As NaN, a missing value fails its own comparison and leaves the others to decide.
        for missing in (None, math.nan):
            self._evaluator.names = {
                f"v{at}": missing if value is None else value for at, value in enumerate(values)
            }
            try:
                return bool(self._evaluator.eval("", previously_parsed=self._tree)) or (
                    None if is_incomplete else False
                )
            except (TypeError, ArithmeticError, ValueError, LookupError, InvalidExpression) as error:
                failure = error
        if is_incomplete:
            return None
        shown = ", ".join(f"{key} = {value!r}" for key, value in zip(self.keys, values, strict=True))
        raise self._given.error(f"cannot be worked out for {shown[:200]} ({failure})")
