"""What `status` shows of a node."""

from __future__ import annotations

import os
import re

from ..common import children
from ..common.files import free_bytes
from ..common.processes import HAS_PROC, output_of
from ..protocol.facts import CountBusySlots, GetFacts, GetLoginAddress, HasProgram, NodeFacts
from ..protocol.request import handles
from .reservations import Reservations, busy_slots
from .session import Session


@handles(GetFacts)
def report(session: Session) -> NodeFacts:
    total, available = _memory()
    return {
        "busy": busy(session),
        "load": round(os.getloadavg()[0], 2),
        "memory_mb": total,
        "memory_free_mb": available,
        "disk_free_mb": free_bytes(session.workdir) // 10**6,
        "gpus": gpus(session),
        "has_python": has_program(session, name=session.python),
    }


@handles(CountBusySlots)
def busy(session: Session) -> int:
    return busy_slots(Reservations(session.alias).reap())


@handles(GetLoginAddress)
def login_address(session: Session) -> str | None:
    return "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]) or None


@handles(HasProgram)
def has_program(session: Session, name: str) -> bool:
    try:
        path = children.find_program(name, session.environment.get("PATH", os.defpath))
    except FileNotFoundError:
        return False
    return os.access(os.path.join(session.workdir, path), os.X_OK)


def gpus(session: Session) -> list[str]:
    """Their names, where NVIDIA's or AMD's tool is installed."""
    if has_program(session, name="nvidia-smi"):
        return re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", tool_output(session, "nvidia-smi", "-L"), re.M)
    if has_program(session, name="rocm-smi"):
        listing = tool_output(session, "rocm-smi", "--showproductname")
        return re.findall(r"^GPU\[\d+\]\s*: Card series:\s*(.*?)\s*$", listing, re.M | re.I)
    return []


def tool_output(session: Session, *argv: str, timeout: float = 10) -> str:
    """What a program prints in the node's environment. It is empty if the program is missing or hangs."""
    folder = session.workdir if os.path.isdir(session.workdir) else "/"
    try:
        done = children.run(list(argv), {**session.environment, "LC_ALL": "C"}, folder, timeout=timeout)
    except OSError:
        return ""
    return "" if done.code is None else done.stdout


def _memory() -> tuple[int | None, int | None]:
    if HAS_PROC:
        with open("/proc/meminfo") as file:
            kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in file}
        available = kilobytes.get("MemAvailable", kilobytes["MemFree"])
        return kilobytes["MemTotal"] * 1024 // 10**6, available * 1024 // 10**6
    total = output_of("sysctl", "-n", "hw.memsize").strip()
    pages = re.findall(r"Pages (?:free|inactive|speculative): +(\d+)", output_of("vm_stat"))
    available = sum(map(int, pages)) * os.sysconf("SC_PAGE_SIZE") // 10**6
    return (int(total) // 10**6 if total.isdigit() else None), (available if pages else None)
