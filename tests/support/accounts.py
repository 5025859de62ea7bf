"""An ordinary user for a node. It exists only in that node's mount namespace, not on this machine."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from .waiting import need

USER, UID, PASSWORD = "researcher", 61234, "open sesame"


def replace_file(host, folder, path, text, mode=0o644):
    """Shows `text` at `path` in the namespace."""
    stand_in = folder / Path(path).name
    stand_in.write_text(text)
    stand_in.chmod(mode)
    host.sh(shlex.join(["mount", "--bind", str(stand_in), path]))


def add_user(host, folder, home):
    hashed = subprocess.check_output([need("openssl"), "passwd", "-1", PASSWORD], text=True).strip()
    users, groups = host.sh("cat /etc/passwd"), host.sh("cat /etc/group")
    folder = folder / "accounts"
    folder.mkdir()
    replace_file(host, folder, "/etc/passwd", f"{users}{USER}:x:{UID}:{UID}::{home}:/bin/sh\n")
    replace_file(host, folder, "/etc/group", f"{groups}{USER}:x:{UID}:\n")
    replace_file(host, folder, "/etc/shadow", f"root:*:1::::::\n{USER}:{hashed}:1::::::\n", 0o600)
    for path in [home, *home.rglob("*")]:
        os.lchown(path, UID, UID)


def allow_sudo(server):
    """The real sudo, for the ordinary user of that server, with a password each time."""
    need("sudo")
    host, folder = server.namespace, server.folder / "accounts"
    rules = f"Defaults timestamp_timeout=0, !lecture, !fqdn, !syslog\n{USER} ALL=(ALL) SETENV: ALL\n"
    replace_file(host, folder, "/etc/sudoers", rules, 0o440)
    replace_file(host, folder, "/etc/hosts", f"127.0.0.1 localhost {os.uname().nodename}\n")
    host.sh("mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd; mount -t tmpfs none /var/lib/sudo")


def open_the_way(host, *folders):
    """Lets every user reach these folders and our Python, though they lie in root's private ones."""
    wanted = sorted({Path(each).resolve() for each in (*folders, sys.prefix, sys.base_prefix)})
    wanted = [path for path in wanted if not set(path.parents) & set(wanted)]
    closed = {path: parent for path in wanted for parent in path.parents if not parent.stat().st_mode & 0o001}
    # Each folder is opened first, and mounted again once an empty folder covers its private parent.
    held = [(fd, shlex.quote(str(path))) for fd, path in enumerate(closed, 3)]
    steps = [f"exec {fd}<{path}" for fd, path in held]
    steps += [f"mount -t tmpfs -o mode=755 none {shlex.quote(str(top))}" for top in set(closed.values())]
    steps += [f"mkdir -p {path}; mount -c --rbind /proc/self/fd/{fd} {path}" for fd, path in held]
    host.sh("\n".join(["umask 022", *steps]))
