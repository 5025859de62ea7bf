"""Tasks: doctor and bisect."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .task import INTERRUPTED, INVENTORY, JSON, NO_SYNC, NODES, Flag, task

if TYPE_CHECKING:
    from ..health.options import Options
    from ..health.trial import Engine
    from .flags import Flags


@task(
    Flag("no-network", "Leave out the measurements between nodes, which sweeps do not need.", bool),
    Flag("rounds", "Measure at most this many rounds of pairs. Default: 31, which covers 32 nodes."),
    INVENTORY,
    NODES,
    JSON,
)
def doctor(flags: Flags) -> int:
    """Check what a run needs on each node and between nodes, and say how to fix each failure."""
    from ..config.value import Value
    from ..health.doctor import examine
    from ..reports.health import doctor_text
    from .console import say

    rounds = flags.read("rounds", Value.count, 31)
    report = examine(flags.inventory, flags.nodes, 0 if "no-network" in flags else rounds, say)
    flags.answer(report.as_json(), doctor_text(report))
    return 0 if report.ok else 1


@task(
    Flag("nodelist", "The nodes to search, as in 'node[01-32]'. Default: those of hosts.yaml."),
    Flag("cmd", "What a trial runs on each node, with {node} and {python}. Default: a network check."),
    Flag("runner", "A program to run instead, with the arguments of AMD Primus's preflight."),
    Flag("engine", "ssh (the default) or slurm. Slurm's flags imply slurm."),
    Flag("output-dir", "Where the logs, summary.txt and report.json go. Default: bisect-out."),
    Flag("trial-timeout-sec", "A trial that runs for longer hangs. Queue time does not count. Default: 900."),
    Flag("link-timeout", "The network check gives up on a link that is silent this long. Default: 10s."),
    Flag("max-concurrent-trials", "How many trials run at once, on different nodes. Default: 2."),
    Flag("preflight-env", "NAME=VALUE for the trials' environment. Give several, or repeat the flag.", list),
    Flag("repeats", "Run each trial this many times, to catch faults that come and go. Default: 1."),
    Flag("partition", "Slurm's partition.", also=("p",)),
    Flag("slurm-time", "Slurm's time limit for a trial, as in 00:45:00."),
    Flag("cpus-per-task", "CPUs to ask Slurm for on each node."),
    Flag("gpus-per-node", "GPUs to ask Slurm for on each node. Trials get it as GPUS_PER_NODE."),
    Flag(
        "login", "Run srun on this node of hosts.yaml, or SSH destination. Default: slurm.login, else here."
    ),
    Flag("preset", "primus: Slurm, runner/primus-cli, 128 CPUs, 8 GPUs and 00:45:00. Needs VENV_ACTIVATE."),
    Flag(
        "scancel-user-on-hang", "Changes nothing: a hung trial's job is always cancelled, and no other.", bool
    ),
    INVENTORY,
    NODES,
    NO_SYNC,
    JSON,
    takes_words=True,
)
def bisect(flags: Flags) -> int:
    """Find the node or link that makes a job fail or hang, or show that there is none."""
    import shlex
    import sys

    from ..config.placeholders import NODE_NAMES
    from ..config.value import Value
    from ..health import bisect_runner
    from ..health.options import read_options
    from ..reports.text import printable
    from .console import say

    command = flags.command(NODE_NAMES) if flags.words or "cmd" in flags else None
    options = read_options(
        flags, flags.inventory, command, flags.read("cmd", Value.text, shlex.join(flags.words))
    )
    search = bisect_runner.BisectRunner(options, say)
    search.keep_out_of_sync(flags.inventory)
    summary = search.run(_engine(flags, options))
    say(f"The logs, summary.txt and report.json are in {options.output_dir}")
    # A terminal has just shown the trials, one by one.
    flags.answer(
        summary.as_json(), printable(summary.conclusion() if sys.stdout.isatty() else summary.text())
    )
    if summary.stopped_by == bisect_runner.INTERRUPTED:
        return INTERRUPTED
    return 0 if summary.finding.verdict == "healthy" else 1


def _engine(flags: Flags, options: Options) -> Engine:
    from ..errors import InputError
    from ..health.slurm_trials import SlurmTrials
    from ..health.ssh_trials import SshTrials
    from ..inventory.names import expand_names
    from .console import say

    inventory, nodelist = flags.inventory, flags.get("nodelist")
    if nodelist and flags.names_nodes:
        raise InputError("name the nodes with --nodelist or with --nodes, not both")
    if options.slurm:
        names = [node.alias for node in flags.nodes] if flags.names_nodes else None
        return SlurmTrials(
            inventory, expand_names(nodelist) if nodelist else names, options.slurm, options, say
        )
    if nodelist and inventory.path is None:
        expand_names(nodelist)
        raise InputError(
            "there is no hosts.yaml that lists these nodes. If they are Slurm's, add --engine slurm."
        )
    nodes = inventory.select(nodelist) if nodelist else flags.nodes
    return SshTrials(inventory, nodes, options, "no-sync" not in flags, say)
