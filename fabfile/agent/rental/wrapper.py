"""Takes the job's token from its file, then becomes the entry. Copied into the job's folder and run alone."""

import os
import sys


def main() -> None:
    token_file, entered_file, variable, entry = sys.argv[1:]
    try:
        with open(token_file, "r+b") as file:
            token = file.read()
            file.truncate(0)
        # One step, so that a start which is being called off has either happened or never will.
        os.rename(token_file, entered_file)
    except FileNotFoundError:
        sys.exit("The job's token is gone: this start was called off, or the job has run already.")
    os.environb[variable.encode()] = token
    os.execv(sys.executable, [sys.executable, os.path.abspath(entry)])


if __name__ == "__main__":
    main()
