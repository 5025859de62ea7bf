"""Tasks: launch."""
