"""The files that `init` writes."""

from pathlib import Path

import yaml

from ..errors import InputError, Say
from .importers import read_hostfile
from .inventory import FILE_NAME

_HEADER = """\
# The machines of this project. `ssh ALIAS` must work without a prompt, and each needs Python 3.9.
# defaults: {user: me, python: ~/venv/bin/python}
# project:
#   setup: python3 -m venv ~/venv && ~/venv/bin/pip install -r requirements.txt
"""
_NODES = """\
nodes:
  here: {local: true, slots: 2}     # this machine, without SSH
  # studio1: {slots: 6, tags: [fast]}
  # gpu[01-04]: {slots: 2, gpus: [0, 1]}
"""
_SWEEP = """\
# Estimates pi from n random points. Put your own command here: {name} inserts a parameter,
# and a last line of JSON on stdout becomes the cell's result.
command:
  - "{python}"
  - -c
  - |
    import json, random, sys
    n, draw = int(sys.argv[1]), random.Random(int(sys.argv[2])).random
    inside = sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(n))
    print(json.dumps({"pi": 4 * inside / n}))
  - "{n}"
  - "{seed}"
cost: n
grid:
  n: [1000, 10000, 100000]
  repeat: {range: 2}
"""


def write_starter_files(folder: Path, hostfile: Path | None, say: Say) -> tuple[list[str], list[str]]:
    """The names of the files written, and of those that were there already."""
    nodes = _NODES
    if hostfile:
        listing = {"nodes": read_hostfile(hostfile, say)}
        nodes = yaml.safe_dump(listing, sort_keys=False, default_flow_style=None, allow_unicode=True)
        if (folder / FILE_NAME).exists():
            raise InputError(f"{FILE_NAME} exists already, and init overwrites nothing. Move it away first.")
    written, kept = [], []
    for name, text in {FILE_NAME: _HEADER + nodes, "sweep.yaml": _SWEEP}.items():
        try:
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
            written.append(name)
        except FileExistsError:
            kept.append(name)
    return written, kept
