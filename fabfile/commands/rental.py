"""Tasks: bootstrap and teardown."""
