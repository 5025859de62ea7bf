"""Requests that agent/health answers."""
