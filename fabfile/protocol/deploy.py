"""Messages that bring files and environments to a node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Optional, TypedDict

from ..common.environment import CommandSpec
from .request import Request, StreamingRequest

if TYPE_CHECKING:
    from ..common.copy_source import FileEntry, Listing, Present

# ---- Large files in a run's copy of the code, which a node stores once for each content

Hashes = dict[str, Optional[str]]
"""SHA-256 by path."""


class FillLargeFiles(Request[Hashes], by="deploy.content"):
    """Adds files to a copy that has been begun. Where the node lacks that content, it takes the workdir's file.

    It returns the hashes of the files that came from the workdir and are not the wanted ones, with None for a
    missing file. A file whose wanted hash is None is taken as it is.
    """

    folder: str
    wanted: Hashes
    modes: dict[str, int]


class UnshareLargeFiles(Request[Hashes], by="deploy.content"):
    """Gives a copy its own large files again, before cells run in it. It answers as `FillLargeFiles` does."""

    folder: str


class ShareLargeFiles(Request[bool], by="deploy.content"):
    """Replaces the unchanged large files of each copy in `folder` with links, unless a pool still runs there."""

    folder: str


class HashInputs(Request[Hashes], by="deploy.content"):
    """Hashes files, folders and globs, which are relative to a copy. An entry that matches nothing has None."""

    folder: str
    inputs: list[str]


# ---- `put` and `get`. A path that a user gave starts at the workdir, unless it begins with `/` or `~`.


class PutPlan(TypedDict):
    path: str
    present: dict[str, Present]


class BeginPut(Request[PutPlan], by="deploy.copy"):
    """Begins a `put`, and says what the node has already. The destination is locked until ReceiveFiles ends."""

    dest: str
    name: str
    """The source's own name, for a destination that is the folder to put it in."""
    entries: dict[str, FileEntry]


class ReceiveFiles(Request[None], by="deploy.copy"):
    """Completes the copy that the login began last. The frames of common/copy_frames.py follow, as a stream."""


class ListedSource(TypedDict):
    path: str
    listing: Listing


class ListSource(Request[ListedSource], by="deploy.copy"):
    src: str


class SendFiles(StreamingRequest[None, bytes], by="deploy.copy"):
    path: str
    files: list[str]
    present: dict[str, Present]


# ---- Building `project.environment` on a node, pointing a login into it, and removing those that nothing uses.

ACTIVATION = "environment.json"
ACTIVATION_SCRIPT = "environment.sh"
"""Both lie in the workdir's .fabfleet/, and name what was synced last. The script is for tasks without an agent."""
OWN_ACTIVATIONS = "node-environments"
"""The folder beside them with a pair for each node that shares the workdir, but needs another build of the lock."""
PYTHON_VARIABLE = "_fabfleet_python"
"""The shell variable with the environment's Python. The script sets it without exporting it."""

Installer = Literal["uv", "micromamba"]


class _OptionalPlatform(TypedDict, total=False):
    processor: str
    """conda's `__archspec`, such as `x86_64_v3`."""


class Platform(_OptionalPlatform):
    """What decides which packages fit a node."""

    system: str
    """`linux` or `darwin`."""
    machine: str
    system_version: str
    """The version of glibc or of macOS. It is empty where the C library is musl."""
    cuda: str
    abi: str
    markers: dict[str, str]
    """The values of Python's environment markers, such as `python_version`."""


class EnvironmentKey(TypedDict):
    id: str
    is_conda: bool
    has_setup: bool
    """Whether `project.setup` is given. Each workdir then has its own environment, which setup may change."""


class Activation(TypedDict):
    folder: str
    build: str
    """An id that changes each time the folder is built."""
    python: str | None
    """The environment's Python, or None for a conda environment without one."""
    variables: dict[str, str]


class BuildBegun(TypedDict):
    folder: str
    incoming: str
    """Where received files lie, and installers run."""
    python: str | None
    """The path of the node's own Python, if it has one."""
    installers: list[str]


class DescribePlatform(Request[Platform], by="deploy.environment"):
    python: str | None
    """The interpreter to ask about, or None for the node's own."""


class UseEnvironment(Request[Optional[str]], by="deploy.environment"):
    """Points this login into the environment, and returns its `{python}`. None if it has to be built first."""

    key: EnvironmentKey
    code: str | None
    """A run's copy of the code, below the workdir's .fabfleet/. The environment stays while the run does."""
    is_current: bool
    """Whether this is the project's present environment, which later logins then start in."""


class LeaveEnvironment(Request[str], by="deploy.environment"):
    """Takes this login out of its environment, and returns the node's own `{python}`."""


class HasEnvironment(Request[bool], by="deploy.environment"):
    pass


class BeginBuild(Request[Optional[BuildBegun]], by="deploy.environment"):
    """Begins a build, for which others in this home wait until EndBuild. None if one has just built it."""

    key: EnvironmentKey


class ReceiveInstaller(Request[None], by="deploy.environment"):
    """Stores an installer on the node. The program follows as a stream."""

    name: Installer


class ReceivePackage(Request[None], by="deploy.environment"):
    """Stores a package for the build. The file follows as a stream."""

    name: str


class RunInstaller(Request[Optional[str]], by="deploy.environment"):
    """Runs an installer. If it fails, returns the end of its output, without the paths in which nodes differ."""

    name: Installer
    arguments: list[str]


class FinishBuild(Request[None], by="deploy.environment"):
    """Marks the environment as whole."""

    variables: dict[str, str]
    lock: Mapping[str, object]


class FindLock(Request["dict[str, object] | None"], by="deploy.environment"):
    """The lock that an environment of this id was built from."""

    id: str


class EndBuild(Request[None], by="deploy.environment"):
    """Ends the build, and removes the environment unless it is whole."""


class PruneEnvironments(Request[dict[str, int]], by="deploy.environment"):
    """Removes unused environments. Returns the bytes freed, by a name that nodes with one folder share."""

    keep_current: bool
    cleaned_runs: list[str]
    """The ids of runs that count as gone, although a dry run has left them."""
    dry_run: bool


# ---- The steps of a sync, in the order in which they are sent.
#
# A signature describes one path. A folder's is "d" and its mode, a link's is "l" and its target, and a file's is "f",
# its mode, size, mtime and ctime.


class Differences(TypedDict):
    whole: list[str]
    delta: list[str]
    """Large files of which the node has an older version."""
    removed: list[str]


class BeginSync(Request[bool], by="deploy.mirror"):
    """Returns whether the workdir is up to date. If it is not, it stays locked until FinishSync."""

    digest: str
    source: list[int]
    """Identifies the project's folder, which may be this very workdir."""
    hosts_files: dict[str, list[int]]
    """The identity of each hosts file, by path. It serves in place of `source` once the folder has changed."""


class InUse(TypedDict):
    launches: list[str]
    """The launches that run on the synced files."""
    paths: list[str]
    """The files that are about to change."""


class CompareFiles(StreamingRequest[Differences, InUse], by="deploy.mirror"):
    """Removes what has gone, makes folders and links, and names the files to send."""

    wanted: dict[str, str]
    """Signatures by path, with each folder before its contents."""


class LinkWorkdir(Request[str], by="deploy.mirror"):
    """A link to the workdir that needs no quoting in any shell. It lasts as long as this sync."""


class UnpackFiles(Request[None], by="deploy.mirror"):
    """Writes the files that CompareFiles has named. Their frames follow as a stream."""


class FinishSync(Request[None], by="deploy.mirror"):
    digest: str


class HasWorkdir(Request[bool], by="deploy.mirror"):
    pass


# ---- Building a node's environment with `project.setup`.


class SetupStarted(TypedDict):
    started: bool


class RunSetup(StreamingRequest[bool, SetupStarted], by="deploy.setup"):
    """Runs `project.setup` if it is due, and returns whether it ran."""

    command: CommandSpec
    stamp: str
    """A hash of the command and of the files that it depends on."""
    force: bool
    once: bool
    """Runs the command only if it has not run since the environment was built. It is for an earlier round's."""


# ---- Making a run's own copy of the code on a node.


class SnapshotRecord(TypedDict):
    """Stored beside a copy, as FOLDER.json, once the copy is whole."""

    outputs: list[str]
    files: dict[str, int]
    """Modification times by path."""
    sizes: list[int]
    """Those files' sizes, in the same order."""


class HasSnapshot(Request[bool], by="deploy.snapshot"):
    folder: str
    """Below the workdir's .fabfleet/, as in the requests that follow."""


class CopySnapshot(Request[Optional[list[str]]], by="deploy.snapshot"):
    """Begins a copy from the synced files, and returns the paths that it lacks.

    The answer is None, and nothing is copied, if the synced files are not the ones that `digest` names.
    """

    folder: str
    digest: str
    changed: list[str]
    """Files that were edited after `digest` was taken, so that sync may have sent the wrong content."""


class CopyAsFound(Request[dict[str, str]], by="deploy.snapshot"):
    """Begins a copy from whatever was synced last, and returns the SHA-256 of each file in it."""

    folder: str
    outputs: list[str]


class PackSnapshot(StreamingRequest[dict[str, list[int]], bytes], by="deploy.snapshot"):
    """Sends the frames of a copy. It returns the size and mode of each file that it has left out."""

    folder: str
    without: list[str]
    """Files to leave out, besides the large ones."""


class UnpackSnapshot(Request[None], by="deploy.snapshot"):
    """Begins a copy from the stream of frames that follows or, with `on_top`, adds those files to the copy."""

    folder: str
    on_top: bool


class FlushSnapshot(Request[None], by="deploy.snapshot"):
    """Returns once the copy would survive a power cut."""

    folder: str


class FinishSnapshot(Request[None], by="deploy.snapshot"):
    """Links the node's own files into the copy, and marks it as whole."""

    folder: str
    outputs: list[str]
    large: dict[str, str]
    """The hashes of the files that may be shared with other copies later."""
