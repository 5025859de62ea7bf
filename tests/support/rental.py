"""A rented job: a provider on loopback, and sshd nodes that hosts.yaml does not list."""

import getpass
import hashlib
import json
import shlex
import sys
from pathlib import Path

import pytest

from .provider import Answer, Provider, archive, member
from .waiting import wait_until

JOB = "7f3c2a10-5b1e-4c9d-8a77-0123456789ab"
IMAGE = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
TOKEN = "job-token-'$(false)\"-51d0c2"
API_KEY = "account-key-9e41b7"
MANIFEST_PATH = f"/experiment-jobs/{JOB}/cluster-bootstrap"
RUNTIME_PATH = "/env-runtime/v1/runtime.tar.gz"
BILLING = "Billing goes on until the job is stopped at the provider."

# Notes each start, with a hash in place of the token. Then it runs until told how to end, in a file.
ENTRY = """\
import hashlib, json, os, sys, time
from sibling import GREETING
env = dict(os.environ)
prefix = next(name for name in env if name.endswith("_TOKEN"))[: -len("TOKEN")]
token = env.pop(prefix + "TOKEN")
node = env[prefix + "NODE"]
start = {"env": env, "pid": os.getpid(), "token": hashlib.sha256(token.encode()).hexdigest()}
with open(f"starts-{node}.jsonl", "a") as file:
    file.write(json.dumps(start) + "\\n")
print(GREETING, node)
while not os.path.exists("ending.py"):
    time.sleep(0.1)
exec(open("ending.py").read())
"""


def sample_manifest(api="https://api.example.com"):
    return {
        "job": JOB,
        "api": api,
        "mode": "independent-runs",
        "image": IMAGE,
        "token": TOKEN,
        "runtime": {"path": RUNTIME_PATH, "sha256": "ab" * 32},
        "members": [
            {"index": 0, "ssh": "ssh -p 2201 root@203.0.113.5"},
            {"index": 1, "ssh": "root@203.0.113.6"},
        ],
    }


def write_program(path, script, shell="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!{shell}\n{script}\n")
    path.chmod(0o755)


class RentedNode:
    """Its `docker` and `podman` are always stand-ins, ahead of any real ones."""

    def __init__(self, fleet, index, gpus, home, env):
        self.index = index
        self.bin = fleet.folder / "programs" / str(index)
        path = {"PATH": f"{self.bin}:/usr/bin:/bin"}
        self.server = fleet.add_node(f"rented{index}", listed=False, home=home, login_env=path | env)
        self.home = self.server.home
        self.folder = self.home / "emt-experiments" / JOB
        self.engine = self.home / "engine"
        self.engine.mkdir(exist_ok=True)
        stand_in = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("container_engine.py"))])
        for name in ("docker", "podman"):
            write_program(self.bin / name, f'exec {stand_in} "$@"')
        listing = "".join(f"GPU {number}: Test H100 (UUID: GPU-{number})\\n" for number in range(gpus))
        write_program(self.bin / "nvidia-smi", f"printf '{listing}'")

    def starts(self):
        return _json_lines(self.folder / f"starts-{self.index}.jsonl")

    def await_start(self):
        return wait_until(self.starts, "the entry to note its start")[-1]

    def engine_calls(self, verb=None):
        return [call for call in _json_lines(self.engine / "calls.jsonl") if verb in (None, call["argv"][0])]

    def end_with(self, code):
        """The entry's last lines, which it runs as soon as they are there."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "draft").write_text(code)
        (self.folder / "draft").rename(self.folder / "ending.py")

    def files_holding(self, secret):
        spellings = [secret.encode(), json.dumps(secret)[1:-1].encode()]
        files = (path for path in self.home.rglob("*") if path.is_file())
        return [path for path in files if any(spelling in path.read_bytes() for spelling in spellings)]

    @property
    def was_contacted(self):
        return len((self.server.folder / "sshd.log").read_text().splitlines()) > 1


def _json_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Rental:
    def __init__(self, fleet):
        self.fleet = fleet
        self.nodes = []
        self.providers = []
        self.runtime = "none"
        self.manifest = sample_manifest() | {"members": []}
        self.move_to(self.new_provider())
        fleet.env.pop("EMT_API_KEY", None)
        fleet.env["FABFLEET_API_KEY"] = API_KEY
        fleet.configure(bootstrap={"settle": 0.1})

    def new_provider(self, certificate=None):
        self.providers.append(Provider(certificate))
        return self.providers[-1]

    def move_to(self, provider):
        self.provider = provider
        self.manifest["api"] = provider.url
        provider.routes[MANIFEST_PATH] = lambda _: Answer(body=self.manifest)
        self.serve(
            archive(member("top/emt_runner.py", ENTRY.encode()), member("top/sibling.py", b"GREETING='hi'"))
        )

    def serve(self, packed):
        self.provider.routes[RUNTIME_PATH] = Answer(body=packed)
        self.manifest["runtime"]["sha256"] = hashlib.sha256(packed).hexdigest()

    def add_node(self, gpus=0, home=None, **env):
        node = RentedNode(self.fleet, len(self.nodes), gpus, home, env)
        login = f"ssh -p {node.server.port} {getpass.getuser()}@{node.server.address}"
        self.manifest["members"].append({"index": node.index, "ssh": login})
        self.nodes.append(node)
        return node

    def add_nodes(self, count):
        return [self.add_node() for _ in range(count)]

    def save_manifest(self, name="manifest.json"):
        return self.fleet.write(name, json.dumps(self.manifest))

    def words(self, *more):
        source = [] if "--manifest" in more else ["--api", self.provider.url]
        return ["--job", JOB, "--identity", self.fleet.key, *source, "--runtime", self.runtime, *more]

    def run(self, task, *more, expect=0, **how):
        """Whatever else a test is about, it shows that no secret is printed and that billing is mentioned."""
        done = self.fleet.run(task, *self.words(*more), expect=expect, **how)
        assert API_KEY not in done.text and TOKEN[-6:] not in done.text
        assert done.stderr.endswith(BILLING + "\n")
        return done

    def bootstrap(self, *more, **how):
        return self.run("bootstrap", *more, **how)

    def teardown(self, *more, **how):
        return self.run("teardown", *more, **how)

    def close(self):
        for node in self.nodes:
            if node.folder.is_dir():
                node.end_with("")
        for provider in self.providers:
            provider.close()


@pytest.fixture(name="rental")
def rental_fixture(fleet):
    rental = Rental(fleet)
    yield rental
    rental.close()


def column(done, key):
    return [row[key] for row in done.json]
