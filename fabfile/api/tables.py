"""A run's rows, as plain values and as a data frame."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..errors import require_extra
from ..runs.folder import RunFolder
from ..sweep import results
from ..sweep.store import Store

if TYPE_CHECKING:
    import pandas


def rows_of(folder: RunFolder) -> Iterable[dict[str, Any]]:
    if folder.kind == "bench":
        from ..bench.rows import out_of, read_rows

        return read_rows(out_of(folder))
    store = Store(folder)
    return results.rows(store, results.finished_cells(store))


def data_frame(rows: list[dict[str, Any]]) -> pandas.DataFrame:
    # A column that is None in every row, such as `max_rss_mb`, is still a column.
    plain = ({key: value for key, value in row.items() if value is None and key != "result"} for row in rows)
    return require_extra("pandas", "pandas").DataFrame(
        [results.flatten(row, "", {}) | blanks for row, blanks in zip(rows, plain, strict=True)]
    )
