"""The strict forms of a job's id, an API's URL and a member's SSH destination."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from ..common.fetch import is_loopback, origin
from ..config.value import Value
from .settings import PLAIN_PATH

_HOST = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_LOGIN = (
    rf"(?:(?P<user>{_HOST})@)?(?P<host>{_HOST}|\[[0-9A-Fa-f:.]+\]|[0-9A-Fa-f]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)"
)
_PORT = r"(?P<port>[0-9]{1,5})"
_SSH_FORMS = (
    rf"(?:ssh +)?{_LOGIN}(?: +-p *{_PORT})?",
    rf"ssh +-p *{_PORT} +{_LOGIN}",
    rf"(?:ssh +)?(?:ssh://)?{_LOGIN}(?::{_PORT})?",
)


class Destination(NamedTuple):
    user: str | None
    host: str
    port: int | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.port and ":" in self.host else self.host
        return (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")


def job_id(value: Value) -> str:
    text = value.text().strip().lower()
    if not re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text):
        raise value.error(f"'{value.text()}' is not a UUID")
    return text


def api_url(value: Value) -> str:
    """Without a last slash. A refused URL is not shown, since it may hold a password."""
    url = value.text().strip().rstrip("/")
    plain = rf"(?i:https?)://(?:{_HOST}|\[[0-9A-Fa-f:.]+\])(?::[1-9][0-9]*)?(?:{PLAIN_PATH})?"
    try:
        if not re.fullmatch(plain, url):
            raise ValueError
        scheme, host, _ = origin(url)
    except ValueError:
        raise value.error(
            "expected a URL such as https://api.example.com, with no user name, query or fragment"
        ) from None
    if scheme != "https" and not is_loopback(host):
        raise value.error(f"{url} is not HTTPS. Plain HTTP is for loopback only.")
    return url


def same_api(one: str, other: str) -> bool:
    return origin(one) == origin(other) and urlsplit(one).path == urlsplit(other).path


def ssh_destination(value: Value) -> Destination:
    text = value.text().strip(" ")
    match = next(filter(None, (re.fullmatch(form, text) for form in _SSH_FORMS)), None)
    if match and not re.fullmatch(r"ssh( +-p *[0-9]+)?", text):
        host, port = match["host"], int(match["port"]) if match["port"] else None
        is_host = re.fullmatch(_HOST, host) or _is_ipv6(host.strip("[]"))
        if is_host and (port is None or 0 < port < 65536):
            return Destination(match["user"], host.strip("[]"), port)
    raise value.error(
        f"'{text}' is not a destination and a port and nothing more, as in 'ssh -p 2201 root@203.0.113.5'"
    )


def _is_ipv6(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).version == 6
    except ValueError:
        return False
