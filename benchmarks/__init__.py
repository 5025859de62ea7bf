"""fabfleet and its peers on the same work, on real sshd nodes. Run them with benchmarks/run."""
