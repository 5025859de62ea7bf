"""Gives a namespace node a configuration for systemd-logind."""

import shlex

WARNING = "systemd-logind kills detached work"


def kill_at_logout(lan, alias, settings="KillUserProcesses=yes\nKillExcludeUsers="):
    """The file is a drop-in, mounted under the node's private /run. No logind runs, so nothing is killed."""
    folder = lan.folder / "logind" / alias
    folder.mkdir(parents=True)
    (folder / "site.conf").write_text(f"[Login]\n{settings}\n")
    target = "/run/systemd/logind.conf.d"
    lan.network.hosts[alias].sh(f"mkdir -p {target}; mount --bind {shlex.quote(str(folder))} {target}")
