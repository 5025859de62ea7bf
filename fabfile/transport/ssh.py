"""The `ssh` command line for a node, and what its failures mean."""

import hashlib
import math
import os
import shlex

from ..common.errors import RefusedError
from ..common.files import private_folder
from ..errors import FleetError
from ..inventory.inventory import SshSettings
from ..inventory.node import Node

# Host-key checking and ciphers are left as the user has them.
_ALWAYS = (
    "BatchMode=yes",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "ServerAliveCountMax=3",
)
_LOGIN_DIGITS = 8
_CHANGED_KEY = (
    "its host key has changed. If the machine was really reinstalled, remove the old key "
    "(ssh-keygen -R) and log in once with: {ssh}"
)
_DEAD = "Check that it is on and that its address is right: {ssh}"
_CAUSES = [
    ("REMOTE HOST IDENTIFICATION HAS CHANGED", _CHANGED_KEY),
    ("has changed and you have requested strict", _CHANGED_KEY),
    (
        "Host key verification failed",
        "its host key is unknown. Check and accept it by logging in once: {ssh}",
    ),
    ("UNPROTECTED PRIVATE KEY", "others can read the key file, so ssh ignores it. Run chmod 600 on it."),
    (
        "Permission denied (",
        "the login was refused. Check user and identity, and unlock the key with ssh-add, "
        "until this needs no prompt: {ssh}",
    ),
    ("Too many authentication failures", "the login was refused after too many keys. Set its identity."),
    ("Could not resolve hostname", "its name is not known. Set host in hosts.yaml, or in your ssh config."),
    ("Connection refused", "the connection was refused. Check that sshd runs there, on this port: {ssh}"),
    ("timed out", "the connection timed out. " + _DEAD),
    ("No route to host", "there is no route to it. " + _DEAD),
    ("Network is unreachable", "there is no route to it. " + _DEAD),
    ("xcode-select", "its python3 is only Apple's stub. Run xcode-select --install there, or set python."),
]


def ssh_options(node: Node, settings: SshSettings) -> list[str]:
    """`ssh` with every option for this node, but without the destination."""
    timeout = math.ceil(settings.connect_timeout)
    options = [*settings.options, *_ALWAYS, f"ConnectTimeout={timeout}"]
    options.append(f"ServerAliveInterval={math.ceil(timeout / 2)}")
    if settings.multiplex:
        persist = math.ceil(settings.persist) or "no"
        options += ["ControlMaster=auto", f"ControlPersist={persist}"]
        options.append(f'ControlPath="{_control_prefix(node, settings)}%C"')
    return [*_login_words(node, settings), *(word for option in options for word in ("-o", option))]


def _login_words(node: Node, settings: SshSettings) -> list[str]:
    flags = {
        "-F": settings.config,
        "-i": node.identity or settings.identity,
        "-l": node.user,
        "-p": node.port,
    }
    return ["ssh", *(word for flag, value in flags.items() if value for word in (flag, str(value)))]


def _control_prefix(node: Node, settings: SshSettings) -> str:
    # Short, since a socket's path may have about 100 bytes. %C is added, to follow edits of the ssh config.
    base = os.environ.get("FABFLEET_TMP", "/tmp")
    try:
        folder = private_folder(os.path.join(base, f"fabfleet-{os.getuid()}"))
    except RefusedError as error:
        raise FleetError(str(error)) from None
    login = repr((_login_words(node, settings), node.host, settings.options))
    return f"{folder}/{hashlib.sha256(login.encode()).hexdigest()[:_LOGIN_DIGITS]}"


def logged_in(nodes: list[Node], settings: SshSettings) -> set[str]:
    """The aliases that seem to have a shared login open."""
    prefixes = {
        node.alias: _control_prefix(node, settings) for node in nodes if settings.multiplex and not node.local
    }
    folders = set(map(os.path.dirname, prefixes.values()))
    sockets = {f"{folder}/{name[:_LOGIN_DIGITS]}" for folder in folders for name in os.listdir(folder)}
    return {alias for alias, prefix in prefixes.items() if prefix in sockets}


def by_hand(node: Node, settings: SshSettings) -> str:
    return shlex.join([*_login_words(node, settings), node.host])


def explain(stderr: str, node: Node, settings: SshSettings) -> str:
    for sign, cause in _CAUSES:
        if sign in stderr:
            return cause.format(ssh=by_hand(node, settings))
    last_lines = " / ".join(line.strip() for line in stderr.strip().splitlines()[-3:])
    return f"the login failed ({last_lines or 'no reason given'}). Try it by hand: {by_hand(node, settings)}"


def was_turned_away(stderr: str) -> bool:
    """Whether a busy sshd (a jump host, say) dropped the login before it began."""
    dropped = "exchange_identification" in stderr or "Connection reset" in stderr
    return dropped and not any(sign in stderr for sign, _ in _CAUSES)


def is_refusal(stderr: str) -> bool:
    return any(sign in stderr for sign in ("Host key verification", "Permission denied (", "Too many auth"))
