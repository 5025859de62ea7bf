"""The soak: sweeps and a launch on real nodes, under faults at random moments."""
