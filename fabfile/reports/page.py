"""Fills in the HTML templates. All text from users and nodes is escaped, and shows its control codes as text."""

from __future__ import annotations

from typing import Any

import jinja2

from .text import duration, plural, printable, show_value


def _as_text(value: Any) -> str:
    if hasattr(value, "__html__"):  # what a macro made
        return value  # type: ignore[no-any-return]
    return printable(value) if isinstance(value, str) else show_value(value)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"duration": duration, "plural": plural, "pixels": "{:.1f}".format}
_templates.tests["amount"] = lambda value: type(value) in (int, float)


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)
