"""What `bench` adds to a repeat, beside a script with fresh logins and a fixed sleep."""

import json
import sys

from .measure import Entry, Scoreboard
from .rig import rig

_REPEATS = 5
_COORDINATOR = """import socket, sys
with socket.create_server(("", int(sys.argv[1]))) as server:
    print("listening", flush=True)
    for _ in range(8): server.accept()
print("{}")
"""
_WORKER = "import socket, sys; socket.create_connection(tuple(sys.argv[1].split(':')))"


def repeat_overhead(board: Scoreboard) -> None:
    with rig() as fleet:
        nodes = fleet.grow(4, slots=2, python=sys.executable)
        fleet.write("coordinator.py", _COORDINATOR)
        fleet.write("worker.py", _WORKER)
        serve, work = f"{sys.executable} -S coordinator.py", f"{sys.executable} -S worker.py"
        commands = {"coordinator_command": serve + " {port}", "worker_command": work + " {connect}"}
        fleet.write("bench.yaml", commands | {"designs": [{"K": 8, "repeats": _REPEATS}]})
        fleet.fabfleet("sync")
        enter, address = "cd fabfleet/*; ", fleet.network.addresses[nodes[0]]

        def bare() -> None:
            workers = f"for _ in 1 2 3 4 5 6 7 8; do {work} 127.0.0.1:50500 & done; wait"
            fleet.sh(f"for _ in $(seq {_REPEATS}); do {serve} 50500 | {{ read _; {workers}; cat; }}; done")

        def script() -> None:
            pair = f"{work} {address}:50500 & {work} {address}:50500; wait $!"
            workers = ["sleep 1.5; " + fleet.remote(alias, enter + pair) for alias in nodes]
            for _ in range(_REPEATS):
                fleet.at_once([fleet.remote(nodes[0], f"{enter}{serve} 50500"), *workers])

        def recorded() -> None:
            lines = (fleet.root / "results/latest/benchmarks.jsonl").read_text().splitlines()
            assert [json.loads(line)["repeat"] for line in lines] == list(range(_REPEATS))

        entries = {
            "the processes alone": Entry(bare),
            "fresh logins and a sleep": Entry(script),
            "fabfleet": Entry(
                lambda: fleet.fabfleet("bench", "--config", "bench.yaml"), fleet.close_masters, recorded
            ),
        }
        alone, peer, ours = board.race(f"{_REPEATS} repeats with K=8 on 4 nodes", entries).values()
    board.at_most("bench: time added to a repeat ÷ the script's", (ours - alone) / (peer - alone), 0.2)
