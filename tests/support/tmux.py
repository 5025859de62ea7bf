"""A real terminal in the project's folder."""

import subprocess

from .fleet import BIN
from .waiting import need, wait_until


class Terminal:
    def __init__(self, fleet):
        self._tmux = [need("tmux"), "-u", "-f", "/dev/null", "-S", fleet.tmp / "tmux"]
        env = fleet.env | {"PATH": f"{BIN}:{fleet.env['PATH']}", "LANG": "C.UTF-8"}
        start = ["new-session", "-d", "-x", "120", "-y", "40", "-c", fleet.root, "bash", "--norc"]
        subprocess.run([*self._tmux, *start], env=env, check=True)

    def type(self, line):
        subprocess.run([*self._tmux, "send-keys", "-l", line + "\n"], check=True)

    def press(self, key):
        subprocess.run([*self._tmux, "send-keys", key], check=True)

    def screen(self):
        return subprocess.check_output([*self._tmux, "capture-pane", "-p"], text=True)

    def wait_for(self, text):
        return wait_until(
            lambda: text in (seen := self.screen()) and seen, lambda: f"{text!r} in:\n{self.screen()}"
        )

    def close(self):
        subprocess.run([*self._tmux, "kill-server"], capture_output=True)
