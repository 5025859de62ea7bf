"""Requests that agent/gang answers."""
