"""The settings under `bootstrap:` in hosts.yaml."""

import re
from dataclasses import dataclass, fields
from typing import Any

from ..config.value import Value

PLAIN_PATH = r"(?:/(?!\.\.?(?:/|$))[A-Za-z0-9._~+@=-]+)+"
"""No query, no escapes, no empty step and none that leads upward."""

_MAX_RUNTIME_MB = 1024


@dataclass(frozen=True)
class Settings:
    images: tuple[str, ...] = (
        "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime",
        "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-devel",
        "nvcr.io/nvidia/jax:25.04-py3",
    )
    entry: str = "emt_runner.py"
    env_prefix: str = "EMT_EXPERIMENT"
    python: str = "python3"
    max_runtime_mb: float = 8
    user_agent: str = "EMT-Compute-Cluster/1.0"
    auth_header: str = "Authorization"
    auth_scheme: str = "Bearer"
    path_prefix: str = ""
    api_timeout: float = 30
    start_timeout: float = 900
    stop_timeout: float = 10
    settle: float = 3


def read_settings(section: Value) -> Settings:
    keys = section.section([field.name for field in fields(Settings)])
    return Settings(**{key: _READERS[key](value) for key, value in keys.items()})


def _matching(value: Value, pattern: str, what: str) -> str:
    text = value.text().strip()
    if not re.fullmatch(pattern, text, re.ASCII):
        raise value.error(f"'{text}' is not {what}")
    return text


def _images(value: Value) -> tuple[str, ...]:
    named = (item for item in value.items() if item.text().strip())
    return tuple(_matching(item, r"[A-Za-z0-9][\w.:/@-]*", "the name of an image") for item in named)


def _entry(value: Value) -> str:
    path = value.text().strip()
    if not path or path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        raise value.error(f"'{path}' is not a path inside the archive's top folder")
    return path


def _megabytes(value: Value) -> float:
    if value.positive() > _MAX_RUNTIME_MB:
        raise value.error(f"is over the limit of {_MAX_RUNTIME_MB}")
    return value.positive()


def _scheme(value: Value) -> str:
    word = _matching(value, r"[\w-]*", "a word such as Bearer, or none")
    return "" if word.lower() == "none" else word


def _path_prefix(value: Value) -> str:
    steps = value.text().strip().strip("/")
    if steps and not re.fullmatch(PLAIN_PATH, "/" + steps):
        raise value.error(f"'{value.text()}' is not a plain path such as /api/v1")
    return "/" + steps if steps else ""


_READERS: dict[str, Any] = {
    "images": _images,
    "entry": _entry,
    "env_prefix": lambda value: _matching(value, r"[A-Za-z_]\w*", "the start of a variable's name"),
    "python": lambda value: _matching(value, r".+", "a program"),
    "max_runtime_mb": _megabytes,
    "user_agent": lambda value: _matching(value, r"[ -~]+", "one line of ASCII text"),
    "auth_header": lambda value: _matching(value, r"[A-Za-z][\w-]*", "the name of a header"),
    "auth_scheme": _scheme,
    "path_prefix": _path_prefix,
    "api_timeout": Value.seconds,
    "start_timeout": Value.seconds,
    "stop_timeout": Value.seconds,
    "settle": Value.seconds,
}
