"""One real OpenSSH server, with a home of its own."""

import os
import socket
import subprocess

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from . import processes
from .waiting import need, wait_until


def make_key(path):
    """As ssh-keygen would, but without a process for each of thousands of keys. Returns the public half."""
    key = Ed25519PrivateKey.generate()
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    path.touch(0o600)
    path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    path.with_suffix(".pub").write_text(f"{public}\n")
    return public


def free_port(address="127.0.0.1"):
    with socket.socket() as probe:
        probe.bind((address, 0))
        return probe.getsockname()[1]


class Sshd:
    def __init__(self, name, folder, home, address, port, prefix=(), flags=()):
        self.name, self.folder, self.home = name, folder, home
        self.address, self.port, self.prefix = address, port, list(prefix)
        self._flags = flags
        folder.mkdir(parents=True)
        home.mkdir(parents=True, exist_ok=True)
        self.host_key = make_key(folder / "host_key")
        self._process = None

    def configure(self, authorized_keys, env, shell=None, options=()):
        """`options` are lines for sshd_config, which win over the usual ones."""
        # sshd starts a login in the passwd home, whatever HOME says.
        login = f'cd "$HOME" && exec {shell or "/bin/sh"} -c "$SSH_ORIGINAL_COMMAND"'
        if folder := os.environ.get(
            "FABFLEET_TEST_NODE_BIN"
        ):  # scripts/other-pythons chooses the nodes' python3
            env = {"PATH": f"{folder}:/usr/bin:/bin", **env}
        variables = " ".join(f'"{name}={value}"' for name, value in {"HOME": self.home, **env}.items())
        (self.folder / "sshd_config").write_text(
            "".join(f"{line}\n" for line in options) + f"ListenAddress {self.address}:{self.port}\n"
            f'HostKey "{self.folder}/host_key"\nPidFile none\nAuthorizedKeysFile "{authorized_keys}"\n'
            "StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"SetEnv {variables}\nForceCommand {login}\n"
        )

    def start(self):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        log = self.folder / "sshd.log"
        log.write_text("")
        command = [
            *self.prefix,
            need("sshd"),
            "-D",
            *self._flags,
            "-f",
            self.folder / "sshd_config",
            "-E",
            log,
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})
        wait_until(lambda: "Server listening" in log.read_text() or self._process.poll() is not None, "sshd")
        assert self._process.poll() is None, log.read_text()

    def stop(self):
        """Ends the server and its connections, as a pulled cable would. Detached processes go on."""
        if self._process:
            family = processes.descendants(self._process.pid)
            processes.kill([self._process.pid, *(pid for pid in family if _is_sshd(pid))])
            self._process.wait()
            self._process = None


def _is_sshd(pid):
    try:
        return "sshd" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False
