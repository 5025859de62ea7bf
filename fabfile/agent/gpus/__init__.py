"""Reads a node's GPUs from nvidia-smi, amd-smi or rocm-smi."""

from __future__ import annotations

from collections.abc import Mapping

from ...common import children
from ...common.processes import output_of
from ...protocol.gpus import Gpu
from . import amd, nvidia

_TOOL_SECONDS = 10


def probe(env: Mapping[str, str]) -> list[Gpu]:
    """It can take seconds, so hold no lock meanwhile. A tool that is missing or hangs tells nothing."""

    def ask(*argv: str) -> str:
        try:
            done = children.run(list(argv), {**env, "LC_ALL": "C"}, timeout=_TOOL_SECONDS)
        except OSError:
            return ""
        return "" if done.code is None else done.stdout

    gpus = nvidia.read(ask) or amd.read_amd_smi(ask) or amd.read_rocm_smi(ask)
    if processes := [process for gpu in gpus for process in gpu["processes"] or ()]:
        users = _users()
        for process in processes:
            process["user"] = users.get(process["pid"])
    return gpus


def _users() -> dict[int, str]:
    from ..top import user_name

    rows = (line.split() for line in output_of("ps", "ax", "-o", "pid=,uid=").splitlines())
    return {int(pid): user_name(int(uid)) for pid, uid in rows}
