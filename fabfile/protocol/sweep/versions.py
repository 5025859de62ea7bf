"""Which pool can run which round.

A pool that is older than a round needs is drained: its running cells finish, and today's pool takes over.
To add a feature that an older pool would overlook or get wrong, name it in `pool_version_needed`. Raise
`POOL_VERSION` as well if its present value has been released.
"""

from __future__ import annotations

from ...common.environment import template_extends
from .journal import RoundSettings

FIRST_POOL_VERSION = 1
"""The version of a pool that does not state one."""
POOL_VERSION = 2


def pool_version_needed(settings: RoundSettings) -> int:
    """The oldest pool that runs this round's cells correctly."""
    files = [file for file in settings["configs"] if file]
    if any("result_file" in file or "collect" in file for file in files):
        return 2
    if any(
        file.keys() & {"needs_checkpoint", "grace", "pass_env", "notify", "max_failures"} for file in files
    ):
        return 2
    if any("function" in file for file in files):
        return 2
    if any(template_extends(name, parts) for file in files for name, parts in file["env"].items()):
        return 2
    if any("has_memory" in file or "shares_gpus" in file for file in files):
        return 2
    if "shared" in settings or "hours" in settings:
        return 2
    return FIRST_POOL_VERSION
