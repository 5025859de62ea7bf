"""Finds how large an array Slurm will take. Each task counts against limits such as MaxSubmitJobs."""

import bisect
import re
from collections.abc import Sequence

from ...protocol.slurm.commands import is_unanswered
from ...transport.slurm import Slurm, SlurmError

_QUEUE_FULL = re.compile(r"(Max|Grp)Submit|job submit limit|Resource temporarily unavailable")


def is_queue_full(words: str) -> bool:
    """Whether a refusal may be about the number of jobs: the user's, the account's or the site's."""
    return bool(_QUEUE_FULL.search(words))


def refusal(slurm: Slurm, options: Sequence[str], tasks: int) -> str | None:
    """Slurm's words against an array of that size, or None if it would take it."""
    try:
        slurm.run("sbatch", *options, f"--array=0-{tasks - 1}", "--test-only", stdin="#!/bin/sh\n")
    except SlurmError as error:
        if is_unanswered(str(error)):
            raise
        return str(error)
    return None


def room(slurm: Slurm, options: Sequence[str], wanted: int) -> tuple[int, str | None]:
    """How many of the tasks Slurm would take now, and its words if that is not all.

    It is found by trial, since a site's own filter may set a limit that no listing shows.
    """
    if not (words := refusal(slurm, options, wanted)):
        return wanted, None
    if wanted == 1 or refusal(slurm, options, 1):
        return 0, words
    sizes = range(2, wanted)
    return 1 + bisect.bisect_left(sizes, True, key=lambda size: bool(refusal(slurm, options, size))), words
