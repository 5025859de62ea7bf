"""How an executor's calls travel, and its requests. Each `folder` is a run's, below the workdir's .fabfleet/.

A call is ASCII text. It has parts, with spaces between them: the function, and then either `(args, kwargs)` or,
if those are large, the keywords' names followed by each argument. A part has pieces, with commas between them:
a pickle, and then its out-of-band buffers. A piece is base64, or "@" and the name of a shared file.

Each pickle holds a value, and a list of the classes in it that the caller's `__main__` has by name.
"""

from __future__ import annotations

from typing import TypedDict

from ..request import Request

SHARED = "shared"
"""The folder, in the run's, with the files that calls name. Each is named by a digest of its contents."""
RESULT_FILE = "fabfleet.pickle"
"""Where in `{out}` an outcome goes that is too large for the attempt's record."""
OUT = "out"
"""The persistent id that stands for the attempt's `{out}` in a pickle."""


class CallSettings(TypedDict):
    python: str
    """The caller's, such as "cpython 3.12". Only the same one can load pickled code."""
    cloudpickle: str
    """The shared file that has the caller's cloudpickle, as a zip."""
    path: list[str]
    """The folders on the caller's `sys.path` that are in the project, from its root."""
    root: str
    """The project's root, from the caller's working folder."""


class WhichPython(Request[str]):
    """The node's `python`, in the form of `CallSettings.python`."""


class ListMissing(Request[list[str]]):
    """Those of these shared files that the node lacks."""

    folder: str
    names: list[str]


class PutShared(Request[None]):
    """A stream follows with the files' contents, one after another."""

    folder: str
    sizes: dict[str, int]


class KeepWorkers(Request[None]):
    folder: str


class ReleaseWorkers(Request[None]):
    """Lets the pool exit at once. If no call is left, the shared files are removed."""

    folder: str
