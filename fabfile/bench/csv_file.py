"""A benchmark's good repeats as CSV. It is made from the JSON lines, and can always be made again."""

from __future__ import annotations

from pathlib import Path

from ..common.errors import describe
from ..common.files import replace_file
from ..errors import Say
from ..runs.flat_rows import csv_bytes, flatten
from .rows import OURS, Row, design_of, has_own_design, read_rows

_PLAIN_COLUMNS = ("design_index", "repeat", "label", "seed", "assignment", "launch_wall_s")
_HEADER_START = ",".join([*_PLAIN_COLUMNS, "params."]).encode()


def write_csv(out: Path, say: Say) -> Path | None:
    """Returns None if it wrote nothing. The rows are safe in `out`, so a failure is only a warning."""
    path = out.with_name(f"{out.name if out.suffix.lower() == '.csv' else out.stem}.csv")
    try:
        if not (rows := read_rows(out)):
            return None
        if path.exists() and not _is_ours(path):
            say(f"warning: {path} was not written by bench, and is left alone. Move it to get the CSV.")
            return None
        own = [_own_fields(row) for row in rows]
        names = dict.fromkeys(name for fields in own for name in fields)
        columns = sorted(names, key=lambda name: not name.startswith("params."))
        table = (
            [*map(row.get, _PLAIN_COLUMNS), *map(fields.get, columns)]
            for row, fields in zip(rows, own, strict=True)
        )
        replace_file(str(path), [csv_bytes([[*_PLAIN_COLUMNS, *columns], *table])])
    except OSError as error:
        say(f"warning: the CSV was not written: {describe(error)}")
        return None
    return path


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADER_START)) == _HEADER_START


def _own_fields(row: Row) -> Row:
    not_results = {*_PLAIN_COLUMNS, OURS} | (set() if has_own_design(row) else {"design"})
    result = {key: value for key, value in row.items() if key not in not_results}
    return flatten(result, "result", flatten(design_of(row), "params", {}))
