"""Tasks: doctor and bisect."""
