"""What passes between the controller and the agent inside a Dask worker."""

NODE_VARIABLE = "FABFLEET_DASK_NODE"
"""Set on workers that fabfleet started: the node's GPUs and workdir, as JSON."""
