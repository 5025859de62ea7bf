"""Real components for tests and benchmarks: sshd nodes, network namespaces, and a project to drive."""
