"""How a call appears in its row: its function's name, and those of its arguments that are short and plain."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

from ..cells import Namer

_LONGEST_TEXT = 100
_MOST_ARGUMENTS = 20


def stem_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return _file_name(str(getattr(function, "__name__", type(function).__name__)))


@functools.lru_cache(maxsize=256)
def _file_name(name: str) -> str:
    return Namer().name(name.strip("<>")[:60])


def params_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    is_plain = type(function) is types.FunctionType
    names = function.__code__.co_varnames[: function.__code__.co_argcount] if is_plain else ()
    params = {
        names[at] if at < len(names) else f"arg{at}": value
        for at, value in enumerate(args[:_MOST_ARGUMENTS])
        if _is_shown(value)
    }
    return params | {name: value for name, value in kwargs.items() if _is_shown(value)} if kwargs else params


def _is_shown(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < 2**63
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT and value.isprintable()
    return value is None or (isinstance(value, float) and math.isfinite(value))
