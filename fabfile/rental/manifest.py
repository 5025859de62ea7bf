"""A provider's description of a rented job, checked as a whole before any of it is used."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from ..config.limits import MAX_DEPTH
from ..config.value import Section, Value
from ..errors import InputError
from ..inventory.names import MAX_NODES
from .addresses import Destination, api_url, job_id, same_api, ssh_destination
from .settings import PLAIN_PATH, Settings

MODES = ("independent-runs",)
MAX_TOKEN = 16384

_KEYS = ("job", "api", "mode", "image", "token", "runtime", "members")
_LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


@dataclass(frozen=True)
class Manifest:
    job: str
    api: str
    image: str
    token: str = field(repr=False)
    runtime_path: str
    runtime_sha256: str
    members: list[Destination]
    """By index."""


class _Pairs(list[tuple[str, Any]]):
    """A JSON object that still has its repeated keys."""


def parse_json(text: str, source: str) -> Value:
    """Raises json.JSONDecodeError if it is not JSON at all."""
    try:
        document = json.loads(text, object_pairs_hook=_Pairs, parse_int=str, parse_float=str, strict=False)
    except RecursionError:
        raise InputError(f"{source}: nested deeper than the limit of {MAX_DEPTH}") from None
    return _as_value(document, source, "", 0)


def _as_value(data: Any, source: str, key: str, depth: int) -> Value:
    value = Value(data, source, key=key)
    if depth > MAX_DEPTH:
        raise InputError(f"{source}: nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(data, _Pairs):
        value.data = {}
        for name, item in data:
            child = _as_value(item, source, f"{key}.{name}" if key else name, depth + 1)
            if name.strip().lower() in value.data:
                raise child.error("the key is repeated")
            value.data[name.strip().lower()] = child
    elif isinstance(data, list):
        value.data = [_as_value(item, source, f"{key}[{at}]", depth + 1) for at, item in enumerate(data)]
    elif isinstance(data, str) and _LINE_BREAK.search(data):
        raise value.error("holds a line break")
    return value


def hide(secret: str, text: str) -> str:
    return text.replace(secret, "[hidden]")


def check_manifest(document: Value, job: str, api: str | None, settings: Settings) -> Manifest:
    """`api` is the one that was called, if any. Keys that are not ours are the provider's own affair."""
    if not isinstance(document.data, dict):
        raise document.error("expected a JSON object with the keys " + ", ".join(_KEYS))
    keys = document.section(_KEYS, others=True)
    token = _token(keys.required("token"))
    try:
        runtime = _mapping(keys.required("runtime"), ("path", "sha256"))
        keys.required("mode").choice(MODES)
        return Manifest(
            job=_job(keys.required("job"), job),
            api=_api(keys.required("api"), api),
            image=_image(keys.required("image"), settings),
            token=token,
            runtime_path=_runtime_path(runtime.required("path")),
            runtime_sha256=_sha256(runtime.required("sha256")),
            members=_members(keys.required("members")),
        )
    except InputError as error:
        raise InputError(hide(token, str(error))) from None


def _mapping(value: Value, keys: tuple[str, ...]) -> Section:
    if not isinstance(value.data, dict):
        raise value.error(f"expected an object with the keys {' and '.join(keys)}")
    return value.section(keys, others=True)


def _token(value: Value) -> str:
    token = value.data
    if not (isinstance(token, str) and token.strip() and token.isprintable() and len(token) <= MAX_TOKEN):
        raise value.error(f"expected printable text of 1 to {MAX_TOKEN:,} characters")
    return token


def _job(value: Value, asked_for: str) -> str:
    if job_id(value) != asked_for:
        raise value.error(f"is {job_id(value)}, but --job asks for {asked_for}")
    return asked_for


def _api(value: Value, called: str | None) -> str:
    url = api_url(value)
    if called and not same_api(url, called):
        raise value.error(f"is {url}, but the API that was called is {called}")
    return url


def _image(value: Value, settings: Settings) -> str:
    image = value.text().strip()
    if image not in settings.images:
        raise value.error(
            f"'{image}' is not on the allow-list ({', '.join(settings.images) or 'empty'}). "
            "If you trust it, list it under bootstrap.images in hosts.yaml."
        )
    return image


def _runtime_path(value: Value) -> str:
    path = value.text().strip()
    if not re.fullmatch(PLAIN_PATH, path):
        raise value.error(f"'{path}' is not a plain path on the API, as in /env-runtime/v1/runtime.tar.gz")
    return path


def _sha256(value: Value) -> str:
    digest = value.text().strip().lower()
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise value.error("expected a SHA-256, as 64 hexadecimal digits")
    return digest


def _members(listing: Value) -> list[Destination]:
    entries = listing.items() if isinstance(listing.data, list) else []
    if not 0 < len(entries) <= MAX_NODES:
        raise listing.error(f"expected a list of 1 to {MAX_NODES:,} members")
    members: dict[int, Destination] = {}
    logins: dict[tuple[str | None, str, int], int] = {}
    for entry in entries:
        keys = _mapping(entry, ("index", "ssh"))
        index = keys.required("index").integer(0, len(entries) - 1)
        if index in members:
            raise keys["index"].error(f"{index} is there twice; the indexes must be 0 to {len(entries) - 1}")
        user, host, port = members[index] = ssh_destination(keys.required("ssh"))
        twin = logins.setdefault((user, host.lower(), port or 22), index)
        if twin != index:
            raise keys["ssh"].error(f"is the same machine as member {twin}")
    return [members[index] for index in sorted(members)]
