"""A table as text for the terminal, a spreadsheet, a web page or a paper. Users' text stays text in each."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...runs.flat_rows import csv_bytes
from ..text import numeric_columns, show_value, table

Rows = Sequence[Sequence[Any]]

_LATEX = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after \\ these would be read as its options
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def _markdown(headers: Sequence[str], rows: Rows) -> str:
    def cell(value: Any) -> str:
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", show_value(value))

    return table(headers, rows, cell, "pipe")


def _latex(headers: Sequence[str], rows: Rows) -> str:
    """It needs \\usepackage{booktabs}."""

    def cell(value: Any) -> str:
        text = show_value(value)
        if type(value) not in (int, float) or math.isnan(value if type(value) is float else 0):
            return "".join(_LATEX.get(char, char) for char in text)
        text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
        return "$" + text.replace(",", r"\,").replace("inf", r"\infty") + "$"

    columns = "".join("r" if is_number else "l" for is_number in numeric_columns(headers, rows))
    lines = [" & ".join(map(cell, row)) + r" \\" for row in (headers, *rows)]
    top = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", lines[0], r"\midrule"]
    return "\n".join([*top, *lines[1:], r"\bottomrule", r"\end{tabular}"])


FORMATS: dict[str, Callable[[Sequence[str], Rows], str]] = {
    "table": table,
    "csv": lambda headers, rows: csv_bytes(map(list, (headers, *rows))).decode().removesuffix("\r\n"),
    "markdown": _markdown,
    "latex": _latex,
}
