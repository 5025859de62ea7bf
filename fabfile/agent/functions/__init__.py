"""What runs in a warm worker, under the node's `python`. It imports little, since each slot pays for that."""
