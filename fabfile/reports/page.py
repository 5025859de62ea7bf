"""The frame of a self-contained HTML report. All text from users and nodes goes through `text`."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from .text import printable, show_value

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1100px; margin: 2em auto; }
body { padding: 0 1em; }
h1 { font-size: 1.5em; margin-bottom: .2em; } h2 { font-size: 1.1em; margin-top: 1.8em; }
.quiet { color: #5d6877; } .scroll { overflow-x: auto; } svg, img { max-width: 100%; height: auto; }
table { border-collapse: collapse; } th { text-align: left; border-bottom: 2px solid #c9d1dc; }
th, td { padding: .2em .9em .2em 0; white-space: nowrap; } td { border-bottom: 1px solid #e6eaf0; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
pre { background: #f4f6f9; padding: .6em; overflow-x: auto; margin: .3em 0 1em; }
"""
# No script runs and nothing is fetched, even if some text were to slip through as markup.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def text(value: Any) -> str:
    return html.escape(printable(value) if isinstance(value, str) else show_value(value))


def html_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    rows = list(rows)
    classes = [
        ' class="number"' if any(type(row[column]) in (int, float) for row in rows) else ""
        for column in range(len(headers))
    ]

    def line(tag: str, values: Sequence[Any]) -> str:
        cells = (f"<{tag}{kind}>{text(value)}</{tag}>" for kind, value in zip(classes, values, strict=True))
        return f"<tr>{''.join(cells)}</tr>\n"

    lines = [line("th", headers), *(line("td", row) for row in rows)]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def page(title: str, sections: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>{text(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{text(title)}</h1>\n" + "\n".join(sections) + "\n</html>\n"
    )
