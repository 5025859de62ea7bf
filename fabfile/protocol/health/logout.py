"""Whether work that is left running on a node outlives the login that started it."""

from __future__ import annotations

from typing import TypedDict

from ..request import Request


class LogoutRule(TypedDict):
    """The setting under which systemd-logind kills this user's processes at logout."""

    user: str
    setting: str
    file: str


class FindLogoutRule(Request["LogoutRule | None"]):
    """The reply is None if detached work survives."""
