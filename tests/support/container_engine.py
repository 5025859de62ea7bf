"""A stand-in for `docker` and `podman`: it records its arguments, and runs the entry as a plain process.

It keeps everything in ~/engine. A file there named `fail-VERB` makes that command fail with its text, and
`hold-VERB` makes the command wait until the file is removed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

STORE = Path.home() / "engine"
CONFIG, LOG, STATUS, IMAGE = (STORE / name for name in ("config.json", "log", "status", "image"))


def run(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--detach", action="store_true", required=True)
    for flag in ("name", "gpus", "device", "security-opt", "network", "volume", "workdir", "entrypoint"):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--shm-size")
    parser.add_argument("--env", action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args(words)
    if CONFIG.exists():
        sys.exit(f'Conflict. The container name "/{given.name}" is already in use')
    CONFIG.write_text(json.dumps(vars(given)))
    if (STORE / "fail-start").exists():
        sys.exit((STORE / "fail-start").read_text())
    folder, _, mounted_at = given.volume.rpartition(":")
    assert given.workdir == mounted_at and given.entrypoint == "python" and IMAGE.read_text() == given.image
    env = dict(entry.split("=", 1) for entry in given.env) | {"FABFLEET_TEST": os.environ["FABFLEET_TEST"]}
    monitor = 'trap : TERM; "$@"; echo $? > "$0.new"; /bin/mv "$0.new" "$0"'
    python = STORE / "python" if (STORE / "python").exists() else sys.executable
    with LOG.open("w") as log:
        process = subprocess.Popen(
            ["/bin/sh", "-c", monitor, STATUS, python, *given.arguments],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    CONFIG.write_text(json.dumps(vars(given) | {"pid": process.pid}))


def container(name):
    if not CONFIG.exists() or json.loads(CONFIG.read_text())["name"] != name:
        sys.exit(f"Error: No such container: {name}")
    config = json.loads(CONFIG.read_text())
    status = "exited" if STATUS.exists() else "running" if "pid" in config else "created"
    code = int(STATUS.read_text()) if status == "exited" else 0
    return {"Config": config, "State": {"Status": status, "Running": status == "running", "ExitCode": code}}


def stop(name):
    if (found := container(name))["State"]["Running"]:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(found["Config"]["pid"], signal.SIGTERM)
        while not STATUS.exists():
            time.sleep(0.02)


def main(verb, *words):
    with (STORE / "calls.jsonl").open("a") as calls:
        calls.write(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ)}) + "\n")
    while (STORE / f"hold-{verb}").exists():
        time.sleep(0.05)
    if (STORE / f"fail-{verb}").exists():
        sys.exit((STORE / f"fail-{verb}").read_text())
    if verb == "run":
        run(words)
    elif verb == "container":
        print(json.dumps([container(words[-1])]))
    elif verb == "image":
        sys.exit(0 if IMAGE.exists() else "No such image")
    elif verb == "pull":
        IMAGE.write_text(words[-1].removeprefix("docker.io/"))
    elif verb == "logs":
        container(words[-1])
        print(LOG.read_text() if LOG.exists() else "", end="")
    elif verb == "stop":
        stop(words[-1])
    elif verb == "rm":
        if container(words[-1])["State"]["Running"] and "--force" not in words:
            sys.exit("cannot remove a running container")
        stop(words[-1])
        for path in (CONFIG, LOG, STATUS):
            path.unlink(missing_ok=True)
    elif verb != "info":
        sys.exit(f"unknown command {verb}")


if __name__ == "__main__":
    main(*sys.argv[1:])
