"""Requests that agent/deploy answers."""
