"""Which of a site's clusters the `directives` send a job to."""

from __future__ import annotations

import re
from collections.abc import Sequence


def named_clusters(directives: Sequence[str]) -> list[str]:
    """Those of the last `--clusters` or `-M`. Without one it is empty, and Slurm uses its default."""
    value = ""
    for word, following in zip(directives, [*directives[1:], ""], strict=False):
        if match := re.fullmatch(r"--clusters?(?:=(.*))?|-M(.*)", word):
            value = match[1] or match[2] or following
    return [name for name in value.split(",") if name]
