"""The helper that runs on nodes. Standard library only, Python 3.9."""
