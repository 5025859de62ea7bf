"""The inventory, connections to its nodes, and sync."""
