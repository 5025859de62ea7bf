"""The entry point of the `fabfleet` program."""

import gc
import sys


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects, and no garbage
    try:
        from .cli.program import main as run_tasks  # most of the start-up, so Ctrl-C is likely to come here

        run_tasks()
    except (KeyboardInterrupt, SystemExit) as ending:
        # Invoke turns a Ctrl-C that comes before the first task into a silent status 1.
        if isinstance(ending, SystemExit) and not isinstance(ending.__context__, KeyboardInterrupt):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
