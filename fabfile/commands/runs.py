"""Tasks: collect, logs, stop, runs, clean and report."""
