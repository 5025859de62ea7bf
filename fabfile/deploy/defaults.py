"""What sync leaves out whatever git says, what is not worth a mention, and what is worth relaying."""

import os
import re
from collections.abc import Collection
from pathlib import Path

LEAST_RELAYED = 32 * 10**6
"""Fewer bytes than this reach the nodes in about the time that it takes to link them."""
NEVER = {".git", ".fabfleet", "__pycache__", ".DS_Store"}
_OUTPUT_FOLDERS = {"results", "logs", "bisect-out"}
_SIGNS_OF_A_MACHINE = ("pyvenv.cfg", "conda-meta", ".fabfleet/sync.lock")
_TRIAL_LOG = re.compile(r"trial-\d+\.log")
_BISECT_OUTPUT = re.compile(rf"{_TRIAL_LOG.pattern}|summary\.txt|report\.json|earlier-[\d_-]+")
_CLUTTER = re.compile(
    r"(^|/)(\.\w+_cache|\.cache|\.hypothesis|\.tox|\.nox|\.idea|\.vscode|\.ipynb_checkpoints|\.coverage)(/|$)"
    r"|(\.egg-info/|\.py[co]|\.sw[op]|~)$"
)


def stays_here(path: str, full: str) -> bool:
    """Whether a folder is our own output, a virtual or conda environment, or a local node's workdir."""
    if path.rstrip("/") in _OUTPUT_FOLDERS:
        return True
    return path.endswith("/") and any(os.path.exists(f"{full}/{sign}") for sign in _SIGNS_OF_A_MACHINE)


def written_by_bisect(folder: Path, names: Collection[str]) -> set[str]:
    """`--output-dir` can name any folder, even one with code in it, so bisect's files are known by their logs."""
    log = next(filter(_TRIAL_LOG.fullmatch, names), None)
    if not log or not (folder / log).is_file() or not os.access(folder / log, os.R_OK):
        return set()
    with open(folder / log, "rb") as file:
        is_ours = re.match(rb"CMD: .*\nNODES \(\d+\): ", file.read(2**16), re.S)
    return set(filter(_BISECT_OUTPUT.fullmatch, names)) if is_ours else set()


def is_clutter(path: str) -> bool:
    """Whether an editor or a development tool left it behind."""
    return bool(_CLUTTER.search(path))
