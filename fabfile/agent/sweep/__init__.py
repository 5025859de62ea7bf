"""A run's queue on one node, the pool that runs its cells, and the delivery of their results."""
