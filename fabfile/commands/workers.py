"""Tasks: launch-workers and bench."""
