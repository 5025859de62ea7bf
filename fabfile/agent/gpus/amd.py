"""Reads amd-smi, and the older rocm-smi. Both change their output between versions, and print N/A for any part."""

from __future__ import annotations

import json
import re
from typing import Any

from ...protocol.gpus import Gpu, GpuProcess
from .values import Ask, megabytes, percent


def _document(text: str) -> Any:
    """Notices about permissions may stand before and after the JSON."""
    for start in re.finditer(r"^[\[{]", text, re.M):
        try:
            return json.JSONDecoder().raw_decode(text, start.start())[0]
        except ValueError:
            continue
    return None


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _known(text: Any) -> str | None:
    return text if isinstance(text, str) and text != "N/A" else None


def _by_gpu(text: str) -> dict[str, Any]:
    document = _document(text)
    entries = _at(document, "gpu_data") or document
    entries = entries if isinstance(entries, list) else [entries]
    return {str(entry["gpu"]): entry for entry in entries if _at(entry, "gpu") is not None}


def read_amd_smi(ask: Ask) -> list[Gpu]:
    if not (static := _by_gpu(ask("amd-smi", "static", "--asic", "--json"))):
        return []
    metrics = _by_gpu(ask("amd-smi", "metric", "--usage", "--mem-usage", "--json"))
    processes = _by_gpu(ask("amd-smi", "process", "--json"))
    return [
        Gpu(
            id=id,
            uuid=None,
            vendor="amd",
            name=_known(_at(entry, "asic", "market_name")) or "AMD GPU",
            parent=None,
            memory_mb=megabytes(_at(metrics, id, "mem_usage", "total_vram")),
            used_mb=megabytes(_at(metrics, id, "mem_usage", "used_vram")),
            use_percent=percent(_at(metrics, id, "usage", "gfx_activity")),
            processes=_amd_smi_processes(_at(processes, id, "process_list")),
        )
        for id, entry in static.items()
    ]


def _amd_smi_processes(listed: Any) -> list[GpuProcess] | None:
    """An idle GPU has one entry, with a sentence in place of a process."""
    if not isinstance(listed, list):
        return None
    return [
        _process(each["pid"], _at(each, "memory_usage", "vram_mem") or each.get("mem_usage"))
        for each in (_at(entry, "process_info") or entry for entry in listed)
        if isinstance(_at(each, "pid"), int)
    ]


def _process(pid: int, memory: object) -> GpuProcess:
    return GpuProcess(pid=pid, user=None, memory_mb=megabytes(memory, "B"), is_graphics=False)


def read_rocm_smi(ask: Ask) -> list[Gpu]:
    cards: dict[str, dict[str, str]] = {}
    listed = ask("rocm-smi", "--showproductname", "--showuse", "--showmeminfo", "vram")
    for id, key, value in re.findall(r"^GPU\[(\d+)\]\s*: ([^:\n]*):[ \t]*(.*?)\s*$", listed, re.M):
        cards.setdefault(id, {})[key.lower()] = value
    used = ask("rocm-smi", "--showpidgpus") if cards else ""
    users = re.findall(r"^PID (\d+) is using \d+ DRM device\(s\):\s*\n([\d ]+)$", used, re.M)
    return [
        Gpu(
            id=id,
            uuid=None,
            vendor="amd",
            name=_known(card.get("card series")) or "AMD GPU",
            parent=None,
            memory_mb=megabytes(card.get("vram total memory (b)"), "B"),
            used_mb=megabytes(card.get("vram total used memory (b)"), "B"),
            use_percent=percent(card.get("gpu use (%)")),
            processes=[_process(int(pid), None) for pid, ids in users if id in ids.split()] if used else None,
        )
        for id, card in cards.items()
    ]
