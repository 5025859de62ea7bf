"""Arithmetic over a cell's parameters, for `cost`, `slots`, `gpus` and `memory`."""

import ast
import json
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..config.value import Value
from ..errors import suggest


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    """Floats overflow at once, where 9**9**9 or "a" * 10**10 would take the machine."""
    return lambda *operands: function(*map(float, operands))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (min, max, len, sum)},
    **{function.__name__: _on_floats(function) for function in (abs, round, int, float)},
    **{
        name: _on_floats(getattr(math, name))
        for name in ("sqrt", "exp", "log", "log2", "log10", "ceil", "floor")
    },
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OPERATORS = {kind: _on_floats(function) for kind, function in _ARITHMETIC.items()} | {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Not: operator.not_,
}
_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.IfExp, ast.Subscript),
    *(ast.Call, ast.Name, ast.Load, ast.Constant, *_OPERATORS),
)


class Formula:
    def __init__(self, value: Value, known: Collection[str]) -> None:
        self._value = value
        self._source = " ".join(value.text().split())
        try:
            self._tree = ast.parse(self._source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise value.error(f"not a formula: {getattr(error, 'msg', 'it is too complex')}") from None
        self._names = self._checked_names(known)
        self._results: dict[str, float] = {}
        self._evaluator: Any = None

    def _checked_names(self, known: Collection[str]) -> list[str]:
        nodes = list(ast.walk(self._tree))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        for node in nodes:
            if isinstance(node, ast.BitXor):
                raise self._value.error("write ** for a power, not ^")
            if isinstance(node, ast.Set):
                raise self._value.error("write a parameter's name without braces here")
            if not isinstance(node, _SYNTAX):
                raise self._value.error(
                    "only arithmetic is allowed: numbers, parameters, operators, if and else"
                )
        for function in map(ast.unparse, called):
            if function not in _FUNCTIONS:
                raise self._value.error(f"unknown function '{function}'. {suggest(function, _FUNCTIONS)}")
        names = sorted({node.id for node in nodes if isinstance(node, ast.Name) and node not in called})
        for name in names:
            if name not in known:
                raise self._value.error(f"unknown parameter '{name}'. {suggest(name, known)}")
        return names

    def __call__(self, params: Mapping[str, Any]) -> float:
        used = [params.get(name) for name in self._names]
        key = repr(used)
        if key not in self._results:
            self._results[key] = self._evaluate(dict(zip(self._names, used, strict=True)))
        return self._results[key]

    def _evaluate(self, names: dict[str, Any]) -> float:
        try:
            result = self._as_number(
                self._tree.value if isinstance(self._tree, ast.Constant) else self._compute(names)
            )
        except (ArithmeticError, TypeError, ValueError, LookupError, RecursionError) as error:
            raise self.error(names, f"cannot be worked out ({error})") from None
        if not 0 <= result < 1e200:
            raise self.error(names, f"gives {result:g}, but must be a finite number, 0 or more")
        return result

    def _as_number(self, result: Any) -> float:
        return float(result)

    def _compute(self, names: dict[str, Any]) -> Any:
        if self._evaluator is None:
            from simpleeval import SimpleEval

            self._evaluator = SimpleEval(operators=_OPERATORS, functions=_FUNCTIONS)
        self._evaluator.names = names
        return self._evaluator.eval(self._source, previously_parsed=self._tree)

    def error(self, params: Mapping[str, Any], problem: str) -> Exception:
        used = {name: params.get(name) for name in self._names}
        return self._value.error(f"{problem} for {json.dumps(used)}" if used else problem)
