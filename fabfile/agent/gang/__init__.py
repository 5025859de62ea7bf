"""This node's part of a group of processes that start together and end together."""
