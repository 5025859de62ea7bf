"""Tasks: scatter, watch and resume."""
