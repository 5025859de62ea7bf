"""Waiting for conditions, and for components that a machine may lack."""

import os
import shutil
import time

import pytest

SEARCH_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"


def wait_until(condition, what="the condition", timeout=60, pause=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    growing = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(pause or growing)
        growing = min(0.2, growing * 1.5)
    return value


def lacking(component):
    if os.environ.get("CI"):
        pytest.fail(f"{component} is missing, and CI skips nothing")
    pytest.skip(f"needs {component}")


def need(program):
    return shutil.which(program, path=SEARCH_PATH) or lacking(program)
