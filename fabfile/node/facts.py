"""What `status` shows of a node."""

from __future__ import annotations

import os
import re
from typing import Any

from .files import free_bytes
from .ledger import Ledger, busy_slots
from .processes import HAS_PROC, find_program, output_of
from .server import Session


def report(session: Session) -> dict[str, Any]:
    total, available = _memory()
    return {
        "busy": busy(session),
        "load": round(os.getloadavg()[0], 2),
        "memory_mb": total,
        "memory_free_mb": available,
        "disk_free_mb": free_bytes(session.workdir) // 10**6,
        "gpus": gpus(session),
        "has_python": has_program(session, session.python),
    }


def busy(session: Session) -> int:
    """Slots that sweeps hold. Asking also ends whatever a killed pool or gang left behind."""
    return busy_slots(Ledger(session.alias).reap())


def login_address(session: Session) -> str | None:
    """The address at which this login arrived."""
    return "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]) or None


def has_program(session: Session, name: str) -> bool:
    try:
        path = find_program(name, session.env.get("PATH") or os.environ.get("PATH", os.defpath))
    except FileNotFoundError:
        return False
    return os.access(os.path.join(session.workdir, path), os.X_OK)


def gpus(session: Session) -> list[str]:
    """Their names, where NVIDIA's or AMD's tool is installed."""
    if has_program(session, "nvidia-smi"):
        return re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", output_of("nvidia-smi", "-L"), re.M)
    if has_program(session, "rocm-smi"):
        listing = output_of("rocm-smi", "--showproductname")
        return re.findall(r"^GPU\[\d+\]\s*: Card series:\s*(.*?)\s*$", listing, re.M | re.I)
    return []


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
