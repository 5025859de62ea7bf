"""Finds what a launched job has written by relative paths, and carries it over to the copy of the next `resume`.

The copy has its own instance of each of the node's small trees of files, as a cell's folder has. The others are links
to the workdir. What has changed behind those while the job ran counts as the job's too.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import time
from collections import deque
from typing import TypedDict

from ...common.copy_source import Listing, list_chosen, make_links_relative
from ...common.files import clone_file, list_folder, read_json, remove_file, remove_tree, write_json
from ...common.trees import is_folder, walk
from ...protocol.deploy import SnapshotRecord
from ...protocol.gang import gang_folder
from ...protocol.launch import COPY, BeginInCopy, EndInCopy, ListWritten, SetCopyAside, Written
from ...protocol.request import handles
from ..deploy.mirror import read_manifest
from ..deploy.snapshot import finished_copies, strays_of
from ..folders.layout import FOLDER, Layout
from ..migrate import places_of_copies
from ..session import Session

_RECORD, _LARGE, _BEGUN, _REACHED = ".json", ".large", ".begun", ".reached"
"""The endings of the files beside a copy."""
_OURS = re.compile(r"code-(now|\d+)(\..*)?")
"""The names in the folder around the copy that are not the job's."""
_MOST_SEARCHED = 100_000
"""How many files are looked at in each of the node's own folders."""
_NOT_SEARCHED = {".git", "__pycache__", ".fabfleet"}
_SIGNS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_LARGE_BYTES = 2**20


class _Begun(TypedDict):
    """Stored beside a copy when the job starts. That file's time is the start, by the disk's own clock."""

    links: dict[str, str]
    """Where each link led that the copy had before the job."""
    results: str


class _Reached(TypedDict):
    """What a job has written among the node's own files."""

    files: dict[str, int]
    """Times of modification by path."""
    unsearched: list[str]


def _copy(session: Session, run: str) -> str:
    return os.path.join(gang_folder(session.workdir, run, session.alias), COPY)


def _copies(session: Session, run: str) -> list[str]:
    """The job's copies of the code, newest first."""
    places = places_of_copies(os.path.dirname(_copy(session, run)))
    found = filter(os.path.isdir, (copy for place in places for copy in finished_copies(place)))
    return sorted(found, key=lambda copy: -os.stat(copy + _RECORD).st_mtime_ns)


@handles(SetCopyAside)
def set_aside(session: Session, run: str) -> None:
    copy = _copy(session, run)
    if copy in _copies(session, run):
        aside = f"{os.path.dirname(copy)}/code-{time.time_ns()}"
        # In this order the files are found whenever a kill comes.
        for ending in (_RECORD, _BEGUN, _REACHED):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(copy + ending, aside + ending)
        os.rename(copy, aside)
    for ending in (_RECORD, _LARGE, _BEGUN, _REACHED):
        remove_file(copy + ending)


@handles(BeginInCopy)
def begin(session: Session, run: str, results: str) -> None:
    copy = _copy(session, run)
    if os.path.exists(copy + _BEGUN):
        return
    own = _own_links(session, _links_in(copy))
    own |= _replace_small_trees(
        session, copy, {path for path in own if not _is_results(session, path, results)}
    )
    write_json(copy + _BEGUN, _Begun(links=_links_in(copy), results=results))
    for earlier in _copies(session, run):
        if earlier != copy:
            staying = [path for path in _written_in(earlier) if not _move(path, earlier, copy, own)]
            if not staying:
                _empty(earlier)


def _is_results(session: Session, path: str, results: str) -> bool:
    return os.path.realpath(os.path.join(session.workdir, path)) == os.path.realpath(results)


def _replace_small_trees(session: Session, copy: str, own_links: set[str]) -> set[str]:
    """Puts real folders and files in the place of those links that a cell would not share. Returns their paths."""
    if not own_links:
        return set()
    (layout := Layout(copy)).refresh("")
    record: SnapshotRecord = read_json(copy + _RECORD)
    made: set[str] = set()
    for path, entry in layout.entries.items():
        source, target = os.path.join(session.workdir, path), os.path.join(copy, path)
        if path in own_links and entry.kind in ("folder", "copy"):
            os.unlink(target)
        elif os.path.dirname(path) not in made:
            continue
        made.add(path)
        if entry == FOLDER:
            os.mkdir(target)
        elif entry.kind == "copy":
            with contextlib.suppress(FileNotFoundError, PermissionError):
                clone_file(source, target)
                record["files"][path] = os.lstat(target).st_mtime_ns
        else:
            leads_to = os.readlink(source) if os.path.islink(source) else source
            os.symlink(source if ".." in leads_to.split("/") else leads_to, target)
    write_json(copy + _RECORD, record)
    return made


def _move(path: str, earlier: str, copy: str, own: set[str]) -> bool:
    """Moves a job's file to the new copy, and says whether it could. It replaces only the node's
    `own` files.
    """
    place = copy
    for part in path.split("/"):
        place = os.path.join(place, part)
        if os.path.islink(place) or os.path.isfile(place):
            if (inner := os.path.relpath(place, copy)) not in own:
                return False
            own.remove(inner)
            os.unlink(place)
    try:
        if os.path.lexists(place):
            return False
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.rename(os.path.join(earlier, path), place)
    except OSError:
        return False
    return True


def _empty(earlier: str) -> None:
    """Empties an earlier copy. The folder stays, so that its list of the node's changed files is still found."""
    remove_tree(earlier)
    os.mkdir(earlier)


@handles(EndInCopy)
def end(session: Session, run: str) -> None:
    copy = _copy(session, run)
    record: SnapshotRecord | None = read_json(copy + _RECORD)
    top = os.path.realpath(copy)
    for path, modified in record["files"].items() if record else ():
        with contextlib.suppress(OSError):
            info = os.lstat(full := os.path.join(top, path))
            if (
                info.st_size >= _LARGE_BYTES
                and info.st_mtime_ns == modified
                and os.path.realpath(full) == full
            ):
                os.unlink(full)


def _links_in(copy: str) -> dict[str, str]:
    links = {}
    for found in walk(copy):
        if found.kind == "link":
            with contextlib.suppress(OSError):  # a running job has removed it
                links[found.name] = os.readlink(os.path.join(copy, found.name))
    return links


def _own_links(session: Session, links: dict[str, str]) -> set[str]:
    return {path for path, leads_to in links.items() if leads_to == os.path.join(session.workdir, path)}


def _written_in(copy: str) -> list[str]:
    """The files and links that the job wrote in a copy. In an older release's copy, links cannot be told."""
    begun: _Begun | None = read_json(copy + _BEGUN)
    links = _links_in(copy).items() - begun["links"].items() if begun else ()
    return [*strays_of(copy), *sorted(path for path, _ in links)]


def note_reached(session: Session, run: str) -> None:
    """Records what the job wrote among the node's own files. Call it as an attempt ends, before
    others write.
    """
    copy = _copy(session, run)
    with contextlib.suppress(OSError):
        if os.path.exists(copy + _BEGUN):
            write_json(copy + _REACHED, _search(session, copy))


def _search(session: Session, copy: str) -> _Reached:
    reached = _Reached(files={}, unsearched=[])
    if not (begun := read_json(copy + _BEGUN)):
        return reached
    since = os.stat(copy + _BEGUN).st_mtime_ns
    for link in sorted(_own_links(session, begun["links"])):
        if not _is_results(session, link, begun["results"]):
            changed, is_whole = _changed_below(session.workdir, link, since)
            reached["files"].update(changed)
            reached["unsearched"] += [] if is_whole else [link]
    if reached["files"]:
        synced = read_manifest(session)["files"]
        reached["files"] = {path: at for path, at in reached["files"].items() if path not in synced}
    return reached


def _changed_below(workdir: str, top: str, since: int) -> tuple[dict[str, int], bool]:
    """The times of the files that have changed, and whether all were looked at. Only `top` may be a link."""
    changed, left = {}, _MOST_SEARCHED
    waiting = deque([(top, False)])
    while waiting:
        path, is_in_changed_folder = waiting.popleft()
        with contextlib.suppress(OSError):
            info = os.stat(full := os.path.join(workdir, path), follow_symlinks=path == top)
            if stat.S_ISDIR(info.st_mode) and os.path.basename(path) not in _NOT_SEARCHED:
                names = list_folder(full)
                if _SIGNS_OF_AN_ENVIRONMENT.isdisjoint(names) and (left := left - len(names)) >= 0:
                    waiting += [(f"{path}/{name}", info.st_mtime_ns >= since) for name in names]
            elif stat.S_ISREG(info.st_mode) and not os.path.islink(full):
                # A file that was moved here keeps its time of modification.
                arrived = info.st_ctime_ns if is_in_changed_folder else 0
                if max(info.st_mtime_ns, arrived) >= since:
                    changed[path] = info.st_mtime_ns
    return changed, left >= 0


@handles(ListWritten)
def list_written(session: Session, run: str, is_over: bool) -> Written:
    written = Written(sources={}, clashing={}, shared=[], overwritten={}, unsearched=[])
    seen: set[str] = set()
    for copy in _copies(session, run):
        own = [path for path in _written_in(copy) if path not in seen]
        seen.update(own)
        written["sources"][copy] = _listing(copy, own, _copy(session, run))
        is_running = not is_over and copy == _copy(session, run)
        stored: _Reached | None = None if is_running else read_json(copy + _REACHED)
        reached = stored or _search(session, copy)
        written["unsearched"] += [path for path in reached["unsearched"] if path not in written["unsearched"]]
        for path in sorted(reached["files"].keys() - seen):
            seen.add(path)
            if not stored or _modified(os.path.join(session.workdir, path)) == reached["files"][path]:
                written["shared"].append(path)
            else:
                written["overwritten"][path] = reached["files"][path]
    written["sources"][session.workdir] = _listing(session.workdir, written["shared"], session.workdir)
    above, names = os.path.dirname(_copy(session, run)), {path.partition("/")[0] for path in seen}
    paths = _written_above(above)
    if clashing := [path for path in paths if path.partition("/")[0] in names]:
        written["clashing"][above] = _listing(above, clashing, above)
    written["sources"][above] = _listing(above, sorted(set(paths).difference(clashing)), above)
    return written


def _written_above(above: str) -> list[str]:
    """What the job has written by paths that begin with `..`."""
    paths = []
    for name in list_folder(above):
        if _OURS.fullmatch(name):
            continue
        if is_folder(full := os.path.join(above, name)):
            inside = (each for each in walk(full) if each.trouble or each.kind in ("file", "link"))
            paths += [os.path.normpath(f"{name}/{each.name}") for each in inside]
        elif os.path.isfile(full) or os.path.islink(full):
            paths.append(name)
    return paths


def _modified(path: str) -> int | None:
    try:
        return os.lstat(path).st_mtime_ns
    except OSError:
        return None


def _listing(top: str, paths: list[str], ran_in: str) -> Listing:
    """Lists these paths. The job knew `top` as `ran_in`, so its absolute links may begin with that."""
    listing = list_chosen(top, paths)
    make_links_relative(listing, ran_in)
    return listing
