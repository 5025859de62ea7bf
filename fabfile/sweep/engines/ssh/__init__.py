"""The ssh engine: a pool on each node, and a controller that rebalances them while it is attached."""
