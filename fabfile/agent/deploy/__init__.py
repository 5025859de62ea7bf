"""The node's half of sync, of `project.setup`, and of a run's copy of the code."""
