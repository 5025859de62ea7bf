"""Turns the page's view into questions for `results`. The files and the commands shown both come from these."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..api.live import OWN, PARAMS, RESULT, RESULTS_NAMES, LiveTable
from .charts import quoted

_WORD = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|[\w.]+""")
_FORMATS = {"csv": "csv", "tex": "latex"}
_STATES = {
    "ok": "{status} == 'ok'",
    "halted": "{status} == 'halted'",
    "failed": "{status} not in ['ok', 'halted']",
    "stale": "{stale}",
}


class Takeaway(NamedTuple):
    """Something to take away. `question` has the arguments of `Cluster.results`."""

    title: str
    files: list[str]
    question: dict[str, Any]


def format_of(file: str) -> str | None:
    """The `--format` of a table's file, or None for a figure."""
    return _FORMATS.get(file.rpartition(".")[2])


def _own(table: LiveTable, name: str) -> str:
    """How `results` knows one of fabfleet's own fields. Its plain name would mean the study's, if there is one."""
    return OWN + name if PARAMS + name in table.keys or RESULT + name in table.keys else name


def _name(table: LiveTable, key: str) -> str:
    """The key's short name where that means the same to `results`, and otherwise its full name."""
    if not (short := key.partition(".")[2]):
        return _own(table, quoted(key))
    is_clear = table.label(key) == short and short not in ("run", "status", *RESULTS_NAMES.values())
    return quoted(short if is_clear and short not in RESULTS_NAMES else key)


def condition(table: LiveTable, state: str, find: str, where: str) -> str | None:
    """One `--where` that chooses the same finished rows as the page's three filters."""
    parts = []
    if state:
        names = {name: _own(table, name) for name in ("status", "stale")}
        parts.append(
            _STATES[state].format(**names) if state in _STATES else f"{names['status']} == {state!r}"
        )
    if find:
        # Find ignores letter case and `in` does not, so each spelling that occurs is named.
        found = (re.search(re.escape(find), name, re.IGNORECASE) for name in table.column("name"))
        spellings = sorted({each[0] for each in found if each}) or [find]
        parts.append(" or ".join(f"{spelling!r} in {_own(table, 'name')}" for spelling in spellings))
    if where:
        own = {key: _own(table, name) for key, name in RESULTS_NAMES.items() if table.resolve(key) == key}
        parts.append(_WORD.sub(lambda word: own.get(word[0], word[0]), where))
    needs_brackets = re.compile(r"\b(or|if)\b").search
    return " and ".join(f"({p})" if len(parts) > 1 and needs_brackets(p) else p for p in parts) or None


def rows_part(table: LiveTable, where: str | None, sort: str, down: bool) -> Takeaway:
    is_sorted = sort in table.keys and (
        sort in table.fields or sort not in (*table.printed, "gpus", "last_line")
    )
    order = {"sort": _name(table, sort), "descending": down} if is_sorted else {}
    return Takeaway("The rows", ["rows.csv"], {"where": where, **order})


def summary_question(table: LiveTable, keys: dict[str, Any], stat: str, has_others: bool) -> dict[str, Any]:
    """The plot as a table: x down the side, and a column for each series. `keys` are from `choose_keys`."""
    across = [_name(table, keys["by"])] if keys["by"] not in (None, keys["x"]) else []
    across += [_own(table, "run")] * has_others
    names = {
        "by": _name(table, keys["x"]),
        "across": ",".join(across) or None,
        "field": _name(table, keys["y"]),
    }
    return names | {"stat": stat, "mcse": True}


def summary_parts(question: dict[str, Any]) -> list[Takeaway]:
    return [
        Takeaway("The plot", ["plot.pdf", "plot.svg", "plot.png"], question),
        Takeaway("Its table", ["table.csv", "table.tex"], question),
    ]


def command(runs: Sequence[str], part: Takeaway) -> str:
    """The command that makes the part's first file."""
    words, file = ["fabfleet", "results", "--run", *runs], part.files[0]
    for flag, value in part.question.items():
        if value is True:
            words.append(f"--{flag}")
        elif value:
            words += [f"--{flag}={value}"] if value.startswith("-") else [f"--{flag}", value]
    ending = f"--format {format} > {file}" if (format := format_of(file)) else f"--plot {file}"
    return f"{' '.join(map(_for_shell, words))} {ending}"


def _for_shell(word: str) -> str:
    """Double quotes are easier to read around text that has single ones, where they are as safe."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)
