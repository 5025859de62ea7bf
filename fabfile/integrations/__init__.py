"""Backends for other libraries. They are clients of api/."""
