"""A project folder, its nodes, and the real program to drive them with."""

import functools
import getpass
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

import yaml

from . import accounts, processes
from .network import Namespace, Network
from .preloaded import Program
from .sshd import Sshd, free_port, make_key
from .waiting import wait_until

REPOSITORY = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
FABFLEET = Program(REPOSITORY, "fabfile")
# Importing either takes ten times as long as most tasks. Other tasks go without, since a larger process forks slower.
_WITH_LIBRARIES = Program(REPOSITORY, "fabfile", ["distributed", "matplotlib.figure"])

# A node's workdir is under a folder named fabfleet too, so the name that follows tells our files apart.
_OUR_NAMES = "|".join(path.name for path in (REPOSITORY / "fabfile").iterdir())
OUR_TRACEBACK = re.compile(rf'File "[^"\n]*\b(fabfile|fabfleet\w*)/({_OUR_NAMES})(/[\w/]+\.py)?", line')
# Without these two capabilities, root is refused by a file's mode just as its owner would be.
_OBEY_MODES = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]
_HALF_WRITTEN = shutil.ignore_patterns("*.pyc.*")
_start_afresh = functools.partial(subprocess.Popen, start_new_session=True)


@functools.cache
def _can_mount():
    probe = ["unshare", "--mount", "true"]
    return os.geteuid() == 0 and subprocess.run(probe, capture_output=True).returncode == 0


class Done(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def text(self):
        return self.stdout + self.stderr


class Running:
    """A controller in the background, in a process group of its own, as in a terminal."""

    def __init__(self, fleet, argv, start=_start_afresh, **how):
        self._files = [tempfile.TemporaryFile(dir=fleet.tmp) for _ in range(2)]  # noqa: SIM115
        self.process = start(argv, stdout=self._files[0], stderr=self._files[1], **how)

    def _so_far(self):
        return [os.pread(file.fileno(), 2**27, 0).decode(errors="replace") for file in self._files]

    @property
    def text(self):
        return "".join(self._so_far())

    def wait_for_text(self, text):
        def seen():
            ended = self.process.poll() is not None
            found = text in self.text
            assert found or not ended, f"it ended without printing {text!r}:\n{self.text}"
            return found

        wait_until(seen, lambda: f"{text!r} in:\n{self.text}")

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self, expect=0, timeout=180):
        """`expect` is the exit status to assert, or None for any."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"it did not end:\n{self.text}") from None
        done = Done(self.process.args, self.process.returncode, *self._so_far())
        assert not OUR_TRACEBACK.search(done.text), done.text
        assert "Exception in thread" not in done.stderr, done.stderr
        assert expect in (None, done.returncode), f"exit {done.returncode}, not {expect}:\n{done.text}"
        return done


class Fleet:
    """Nodes are local, on loopback or, with `namespaces`, on a private network. Only local ones see the project."""

    def __init__(self, folder, namespaces=False, quick_logins=True, agent=None):
        """`agent` is an unpacked copy that each home gets, so that not every node has to compile its own."""
        self.agent = agent
        self.older_agents = []
        self.folder = folder
        self.root = folder / "controller" / "my project"
        self.home = folder / "controller" / "home"
        self.root.mkdir(parents=True)
        self.home.mkdir()
        self.tmp = Path(tempfile.mkdtemp(prefix="ff", dir="/tmp"))  # short, for ssh's sockets
        self.token = self.tmp.name
        self.key = folder / "key"
        make_key(self.key)
        self.known_hosts = folder / "known_hosts"
        self.known_hosts.write_text("")
        self.ssh_config = folder / "ssh_config"
        self.ssh_config.write_text(
            f'User {getpass.getuser()}\nIdentityFile "{self.key}"\nIdentitiesOnly yes\nIdentityAgent none\n'
            f'UserKnownHostsFile "{self.known_hosts}"\nGlobalKnownHostsFile /dev/null\nUpdateHostKeys no\n'
            + ("KexAlgorithms curve25519-sha256\n" if quick_logins else "")
        )
        self._sshd_flags = (
            ["-r"] if quick_logins else []
        )  # it then does not load itself again for each connection
        self.network = Network() if namespaces else None
        self.servers = {}
        self._mounts = []
        self._uses_dask = False
        self.settings = {"ssh": {"config": str(self.ssh_config)}, "nodes": {}}
        self.env = {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("FABFLEET_", "OMP_"))
            },
            # A launcher such as pyenv's would cost each start of a local node's Python a tenth of a second.
            "PATH": f"{sysconfig.get_config_var('BINDIR')}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "FABFLEET_TMP": str(self.tmp),
            processes.VARIABLE: self.token,
        }

    def add_local(self, alias, **keys):
        self.give_agent(self.home)
        self.configure(nodes={alias: {"local": True, **keys}})

    def give_agent(self, home):
        for agent in [self.agent, *self.older_agents] if self.agent else ():
            if not (link := home / ".fabfleet/agent" / agent.name).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(agent)

    def add_node(
        self,
        alias,
        *,
        home=None,
        shell=None,
        login_env=None,
        interface="eth0",
        listed=True,
        address=None,
        ordinary=False,
        sees_project=False,
        sshd_options=(),
        **keys,
    ):
        """Starts an sshd. `keys` go into hosts.yaml, unless the node is not to be `listed` there.

        An `ordinary` node's logins are the user in accounts.py. On other listed nodes they are root, but file
        modes bind them. An unlisted node keeps all of root's powers, as a rented machine does.
        The controller's folders are hidden as on another machine, unless a loopback node `sees_project`.
        """
        home = home or self.folder / "homes" / alias
        folder = self.folder / "servers" / alias
        if self.network:
            host = self.network.add(alias, interface)
            server = Sshd(
                alias, folder, home, self.network.addresses[alias], 22, host.prefix, self._sshd_flags
            )
            self._isolate(host, server)
        else:
            # An address of its own, so that tests in parallel cannot take each other's ports.
            number = zlib.crc32(f"{self.token}{alias}".encode())
            address = address or f"127.{1 + number % 250}.{number // 250 % 250}.{2 + number // 62500 % 250}"
            server = Sshd(alias, folder, home, address, free_port(address), flags=self._sshd_flags)
        if ordinary and self.agent:  # That user could not follow a link to it.
            shutil.copytree(self.agent, home / ".fabfleet/agent" / self.agent.name, ignore=_HALF_WRITTEN)
        if os.geteuid() == 0 and ordinary:
            self._make_ordinary(server)
        if not (self.network or sees_project) and _can_mount():
            self._hide_controller(server, has_namespace=ordinary)
        if os.geteuid() == 0 and listed and not ordinary:
            server.prefix += _OBEY_MODES
        if not ordinary:
            self.give_agent(home)
        env = {"FABFLEET_TMP": self.tmp, processes.VARIABLE: self.token, **(login_env or {})}
        server.configure(self.key.with_suffix(".pub"), env, shell, sshd_options)
        server.start()
        self.servers[alias] = server
        name = server.address if server.port == 22 else f"[{server.address}]:{server.port}"
        with self.known_hosts.open("a") as file:
            file.write(f"{name} {server.host_key}\n")
        with self.ssh_config.open("a") as file:
            file.write(f"Host {alias}\n  HostName {server.address}\n  Port {server.port}\n")
        if listed:
            self.configure(nodes={alias: keys})
        return server

    def add_nodes(self, **slots):
        return [self.add_node(alias, slots=count) for alias, count in slots.items()]

    def _hide_controller(self, server, has_namespace):
        cover = f"mount -t tmpfs none {shlex.quote(str(self.folder / 'controller'))}"
        if has_namespace:
            server.namespace.sh(cover)
        else:
            server.prefix += ["unshare", "--mount", "sh", "-c", f'{cover} && exec "$@"', "sh"]

    def _make_ordinary(self, server):
        if self.network:
            host = self.network.hosts[server.name]
        else:
            host = Namespace(["--mount"])
            self._mounts.append(host)
        server.namespace, server.prefix = host, host.prefix
        self.folder.chmod(0o755)
        self.tmp.chmod(0o1777)
        accounts.add_user(host, server.folder, server.home)
        accounts.open_the_way(host, self.folder, REPOSITORY)
        self.ssh_config.write_text(
            f"Host {server.name}\n  User {accounts.USER}\nHost *\n{self.ssh_config.read_text()}"
        )

    def _isolate(self, host, server):
        hosts = self.folder / "etc_hosts"
        hosts.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in self.network.addresses.items())
        )
        users = [
            line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")
        ]
        passwd = server.folder / "passwd"
        passwd.write_text("\n".join([f"root:x:0:0:root:{server.home}:/bin/sh", *users, ""]))
        host.sh(
            f"mount --bind {shlex.quote(str(hosts))} /etc/hosts;"
            f"mount --bind {shlex.quote(str(passwd))} /etc/passwd;"
            "mount -t tmpfs none /run; mkdir /run/sshd;"
            f"mount -t tmpfs none {shlex.quote(str(self.root.parent))}"
        )

    def configure(self, **sections):
        """Adds to sections of hosts.yaml."""
        for name, keys in sections.items():
            self.settings.setdefault(name, {}).update(keys)
        draft = self.write(".hosts.draft", self.settings)
        draft.replace(self.root / "hosts.yaml")

    def write(self, name, content):
        """Text and bytes as they are, anything else as YAML."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = yaml.safe_dump(content, sort_keys=False)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def workdir(self, alias):
        home = self.servers[alias].home if alias in self.servers else self.home
        return home / "fabfleet" / self.root.name

    def start(self, *words, program=FABFLEET, env=None, cwd=None, stdin=subprocess.DEVNULL):
        cwd, env, words = cwd or self.root, self.env | (env or {}), list(map(str, words))
        self._uses_dask |= not {"dask", "--scheduler"}.isdisjoint(words)
        if program is FABFLEET and (self._uses_dask or not {"report", "--plot"}.isdisjoint(words)):
            program = _WITH_LIBRARIES
        if isinstance(program, Program) and stdin == subprocess.DEVNULL and program.can_fork(env):
            namespace = self.network and self.network.controller.pid
            return Running(self, words, program.fork, cwd=cwd, env=env, namespace=namespace)
        # nsenter moves to / on entering a mount namespace.
        prefix = [*self.network.controller.prefix, "env", "-C", str(cwd)] if self.network else []
        return Running(self, [*prefix, *map(str, program), *words], cwd=cwd, env=env, stdin=stdin)

    def run(self, *words, expect=0, **how):
        return self.start(*words, **how).finish(expect)

    def rows(self, run="latest"):
        path = self.root / "results" / run / "results.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n") if line] if path.exists() else []

    def processes(self):
        """What this test's controllers and nodes have running, apart from ssh's shared masters."""
        found = processes.started_by(self.token)
        return {pid: line for pid, line in found.items() if not line.startswith(("ssh: ", "ssh -F"))}

    def programs(self, text):
        """Those whose command line has this text. A child has its parent's until it is loaded, and is left out."""
        found = {pid: line for pid, line in self.processes().items() if text in line}
        return {pid: line for pid, line in found.items() if processes.parent_of(pid) not in (None, *found)}

    def assert_no_processes(self, timeout=30):
        wait_until(lambda: not self.processes(), lambda: f"these to end: {self.processes()}", timeout)

    def assert_all_has_ended(self):
        """Only a pool is waited for. It gives up its reservation just before it exits, so no task can wait for that."""
        left = {pid: line for pid, line in self.processes().items() if pid != os.getpid()}
        assert not [line for line in left.values() if line and ".pool import" not in line]
        wait_until(lambda: not any(map(processes.is_alive, left)), f"these to end: {left}")

    def close_masters(self):
        for path in self.tmp.glob("fabfleet-*/*"):
            if path.is_socket():
                subprocess.run(["ssh", "-F", "none", "-S", path, "-O", "exit", "none"], capture_output=True)

    def close(self):
        self.close_masters()
        processes.kill(processes.started_by(self.token))
        for server in self.servers.values():
            server.stop()
        for namespace in self._mounts:
            namespace.close()
        if self.network:
            self.network.close()
        shutil.rmtree(self.tmp, ignore_errors=True)
