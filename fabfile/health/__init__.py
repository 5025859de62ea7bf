"""Checks of nodes and links, and the search for bad ones."""
