"""Requests that agent/sweep answers, and the records of a journal."""
