import argparse
import signal
import sys

from tabulate import tabulate

from . import (
    balance,
    dashboard,
    functions,
    gangs,
    logins,
    memory,
    packing,
    peers,
    relay,
    storage,
    throughput,
    transfer,
)
from .chaos import soak
from .measure import Scoreboard

BENCHMARKS = {
    "cells": throughput.no_op_cells,
    "many-cells": throughput.many_cells,
    "one-cell": throughput.one_cell,
    "outputs": throughput.cells_with_outputs,
    "functions": functions.scipy_calls,
    "empty-calls": functions.empty_calls,
    "shared": functions.shared_array,
    "delay": throughput.delayed_links,
    "balance": balance.unknown_speeds,
    "remembered": balance.remembered_speeds,
    "packing": packing.mixed_memory,
    "detached": peers.detached,
    "lost": peers.lost_node,
    "lost-balancer": peers.lost_balancer,
    "balancer": peers.balancer_cost,
    "memory": memory.large_runs,
    "exec": logins.execute,
    "list": logins.list_tasks,
    "status": logins.status,
    "sync": transfer.sync,
    "relay": relay.dataset,
    "collect": transfer.collect,
    "storage": storage.included_data,
    "bench": gangs.repeat_overhead,
    "dashboard": dashboard.large_run,
}


def main() -> int:
    # Started in the background, we would ignore Ctrl-C, and so would the programs that we end with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.argv[1:2] == ["chaos"]:
        return soak.main(sys.argv[2:])
    parser = argparse.ArgumentParser(
        prog="benchmarks/run",
        description="Exits with 1 if a target is missed.",
        epilog="For the soak, see benchmarks/run chaos --help.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Default: all of {', '.join(BENCHMARKS)}.")
    parser.add_argument(
        "--runs", type=int, default=3, help="Runs of each; short work gets three times as many."
    )
    given = parser.parse_args()
    if unknown := set(given.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    if given.runs < 1:
        parser.error("--runs must be at least 1")
    board = Scoreboard(given.runs)
    for name in given.names or BENCHMARKS:
        BENCHMARKS[name](board)
    print("\n" + tabulate(board.targets, ["what", "measured", "target", ""], "github", disable_numparse=True))
    return int(any(target.verdict != "met" for target in board.targets))


sys.exit(main())
