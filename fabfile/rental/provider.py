"""Gets a job's manifest, from the provider's API or from a file."""

import json
import os
import re
from pathlib import Path

from ..common.errors import RefusedError
from ..common.fetch import Reply, fetch
from ..config.text import read_text
from ..debug import log
from ..errors import FleetError, InputError
from ..transport.ssh import API_KEY_VARIABLES
from .manifest import Manifest, check_manifest, hide, parse_json
from .settings import Settings

MAX_REPLY_BYTES = 4 * 2**20


def read_manifest(path: Path, job: str, settings: Settings) -> Manifest:
    try:
        document = parse_json(read_text(path), str(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {_json_mistake(error)}") from None
    return check_manifest(document, job, None, settings)


def _json_mistake(error: json.JSONDecodeError) -> str:
    """What is wrong, without quoting a text that holds the token."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not after:
        return "the file is empty"
    if after.startswith(("#", "//", "/*", "```")):
        return "remove the comment or code fence"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "remove the comma before the closing bracket"
    return error.msg


def request_manifest(api: str, job: str, settings: Settings) -> Manifest:
    variable, key = _api_key()
    url = f"{api}{settings.path_prefix}/experiment-jobs/{job}/cluster-bootstrap"
    log.debug("asking %s for the manifest, with the key in %s", api, variable)
    try:
        reply = _post(url, key, settings)
        if not 200 <= reply.status < 300:
            raise FleetError(f"{url}: {_refusal(reply, variable)}{_stated_reason(reply, key)}")
        try:
            document = parse_json(reply.body.decode("utf-8-sig"), f"the manifest from {api}")
        except ValueError:
            raise FleetError(
                f"{url}: the reply is not JSON (its type is {reply.headers.get_content_type()}). "
                "Check --api and bootstrap.path_prefix: a web page or a proxy may have answered."
            ) from None
        manifest = check_manifest(document, job, api, settings)
        if manifest.token == key:
            raise InputError(f"{document.source}: token: is your API key itself, which no node may get")
        return manifest
    except FleetError as error:
        raise type(error)(hide(key, str(error))) from None


def _api_key() -> tuple[str, str]:
    for variable in API_KEY_VARIABLES:
        if key := os.environ.get(variable, "").strip():
            if not re.fullmatch(r"[ -~]+", key):
                raise InputError(f"{variable} holds a line break or a character that no API key has")
            return variable, key
    raise InputError(f"--api needs your API key in {' or '.join(API_KEY_VARIABLES)}")


def _post(url: str, key: str, settings: Settings) -> Reply:
    headers = {
        "Accept": "application/json",
        "Content-Type": "application/json",
        "User-Agent": settings.user_agent,
        settings.auth_header: f"{settings.auth_scheme} {key}".strip(),
    }
    try:
        reply = fetch(url, headers, body=b"{}", limit=MAX_REPLY_BYTES, timeout=settings.api_timeout)
    except RefusedError as error:
        raise FleetError(f"{url}: {error}") from None
    if len(reply.body) > MAX_REPLY_BYTES:
        raise FleetError(f"{url}: the reply is larger than the limit of {MAX_REPLY_BYTES // 2**20} MB")
    return reply


def _refusal(reply: Reply, variable: str) -> str:
    wait = reply.headers.get("Retry-After", "").strip()
    when = f"in {wait} s" if re.fullmatch(r"[0-9]{1,6}", wait) else "in a minute"
    causes = {
        401: f"the API key was not accepted (HTTP 401). Check {variable}.",
        403: f"the API key in {variable} is not allowed to do this (HTTP 403).",
        404: "no such job was found (HTTP 404). Check --job, --api and bootstrap.path_prefix.",
        429: f"too many requests (HTTP 429). Try again {when}.",
    }
    if reply.status >= 500:
        return f"the provider's server failed (HTTP {reply.status}). Try again {when}."
    return causes.get(reply.status, f"the provider refused the request (HTTP {reply.status}).")


def _stated_reason(reply: Reply, key: str) -> str:
    """The reason in a JSON error. The rest of a body is never shown, since it may hold a token."""
    try:
        body = json.loads(reply.body)
    except (ValueError, RecursionError):
        return ""
    fields = body if isinstance(body, dict) else {}
    for name in ("detail", "message", "error"):
        if isinstance(reason := fields.get(name), str):
            for secret in filter(None, [key, fields.get("token")]):
                reason = hide(str(secret), reason)
            return f" It says: {' '.join(reason.split())[:300]}"
    return ""
