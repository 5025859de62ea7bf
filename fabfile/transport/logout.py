"""Warns about nodes that kill detached work when the login that started it closes."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import Say
from ..inventory.names import fold_reasons
from ..protocol.health.logout import FindLogoutRule
from .agent_client import AgentClient
from .sessions import SessionPool

_TIMEOUT = 60


def logout_warning(agent: AgentClient) -> str | None:
    """Why detached work will not survive on this node, with the fix."""
    rule = agent.call(FindLogoutRule(), timeout=_TIMEOUT)
    if not rule:
        return None
    return (
        f"systemd-logind kills detached work there when the login closes ({rule['setting']} in {rule['file']}). "
        f"Have root add 'KillExcludeUsers=root {rule['user']}' under [Login] in that file and restart "
        "systemd-logind. loginctl enable-linger alone does not prevent it."
    )


def warn_about_logout(sessions: SessionPool, say: Say, aliases: Iterable[str] | None = None) -> None:
    """Asks those nodes, or all. One that cannot be asked is left for the caller's next step to report."""
    answers = sessions.each(logout_warning, aliases)
    for line in fold_reasons({alias: text for alias, text in answers.items() if isinstance(text, str)}):
        say(f"Warning: {line}")
