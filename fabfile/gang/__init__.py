"""Processes that start together and die together."""
