"""Failures that code on a node can explain to the user."""


class RefusedError(Exception):
    """An operation cannot be done, for a reason that the user should read."""


def describe(error: OSError) -> str:
    reason = error.strerror or str(error)
    return f"{reason}: {error.filename2 or error.filename}" if error.filename else reason
