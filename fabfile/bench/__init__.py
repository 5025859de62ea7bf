"""Workers, and benchmarks of a coordinator with its workers."""
