"""Requests that agent/rental answers."""
