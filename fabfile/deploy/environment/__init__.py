"""`project.environment`: it is resolved here into one lock, from which each node builds it."""
