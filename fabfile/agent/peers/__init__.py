"""The links between nodes, and the process on each node that balances a sweep without its controller."""
