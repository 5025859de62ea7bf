"""Tasks that run your own commands on nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..reports.text import printable
from .console import say_failures
from .task import INVENTORY, JSON, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags


@task(
    Flag("cmd", "A command for sh, with {node} and {python}. Or give its words after --."),
    Flag("timeout", "End the command after this long, as in 30s or 5m."),
    INVENTORY,
    NODES,
    JSON,
    name="exec",
    takes_words=True,
)
def execute(flags: Flags) -> int:
    """Run a command on every node, and fold identical output."""
    from dataclasses import asdict

    from ..inventory.names import fold_names
    from ..transport.execute import group_alike

    answers = [asdict(each) for each in flags.cluster.exec(flags.take("cmd"), **flags.arguments())]
    blocks = [
        f"== {fold_names(aliases)}" + (f" (exit {code})" if code else "") + f" ==\n{output}"
        for (code, output), aliases in group_alike(answers).items()
    ]
    flags.answer({"nodes": answers}, printable("\n".join(block.rstrip("\n") for block in blocks)))
    say_failures({answer["alias"]: answer["error"] for answer in answers if answer["error"]})
    return 0 if all(answer["exit_code"] == 0 for answer in answers) else 1
