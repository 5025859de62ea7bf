"""JSON for short lines that come by the thousand, where `json` spends more on getting ready than on the line."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

_decode_start = json.JSONDecoder().raw_decode


def encoder(**options: Any) -> Callable[[Any], str]:
    """As `JSONEncoder(**options).encode`, which builds its C encoder anew for every value."""
    usual = json.JSONEncoder(check_circular=False, **options)
    if not (make := getattr(json.encoder, "c_make_encoder", None)):
        return usual.encode
    text, separators = json.encoder.encode_basestring_ascii, (usual.key_separator, usual.item_separator)
    pieces = make(None, usual.default, text, None, *separators, usual.sort_keys, False, True)
    return lambda value: "".join(pieces(value, 0))


def decode(line: bytes) -> Any:
    """As `json.loads`, for a line with no space around its value."""
    text = line.decode()
    value, end = _decode_start(text)
    return value if end == len(text) else json.loads(text)
