"""Requests that agent/slurm answers."""
