"""Sweeps: cells, their costs, the plan, the engines that run them, and results."""
