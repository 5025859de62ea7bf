"""Reads a text file however its editor saved it."""

import json
from pathlib import Path

from ..errors import InputError

MAX_FILE_BYTES = 32 * 2**20


def read_text(path: Path, label: str | None = None) -> str:
    label = label or str(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{label}: cannot read it: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{label}: larger than the limit of 32 MB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label}:{line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
