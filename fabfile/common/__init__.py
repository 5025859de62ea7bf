"""Atomic files, processes and framing, for the controller and the agent alike."""
