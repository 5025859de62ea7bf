"""The two halves of put and get, joined directly."""

import contextlib
import itertools
import json
import os
import random
import threading

import pytest

from fabfile.common import copy_target
from fabfile.common.copy_source import DATA, list_source, send_files
from fabfile.common.copy_target import CopyTarget
from fabfile.common.errors import RefusedError
from fabfile.common.wire import CHUNK

CONTENT = random.Random(0).randbytes(4 * CHUNK + 5)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(CONTENT)
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "there/copy"


def copy(source, target, frames=None, meanwhile=lambda: None):
    """Stops after that many frames. Returns the bytes that were sent, and the last event."""
    entries = list_source(str(source))["entries"]
    files = [path for path, entry in entries.items() if entry["kind"] == "file"]
    sent, event = 0, None
    with contextlib.closing(CopyTarget(str(target), entries)) as receiver:
        stream = send_files(str(source), files, receiver.prepare("the node"))
        for number, frame in enumerate(itertools.islice(stream, frames)):
            receiver.take(frame)
            if frame[:1] == DATA:
                sent += len(frame) - 1
            else:
                event = json.loads(frame[1:])["kind"]
            if number == 2:
                meanwhile()
    return sent, event


def rewrite(path, content):
    """Its size and time may stay the same."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("chunks", range(6))
def test_a_copy_goes_on_where_it_stopped(source, target, chunks):
    first, _ = copy(source, target, frames=1 + chunks)
    assert not target.exists()
    assert copy(source, target) == (len(CONTENT) - first, "end")
    assert target.read_bytes() == CONTENT and os.listdir(target.parent) == ["copy"]
    assert copy(source, target) == (0, "unchanged")


@pytest.mark.parametrize("frames", [3, None], ids=["half copied", "copied"])
@pytest.mark.parametrize(
    "edited", [b"!" + CONTENT[1:], CONTENT[:9], b""], ids=["same size", "shorter", "empty"]
)
def test_a_source_that_changed_since_is_copied_afresh(source, target, frames, edited):
    copy(source, target, frames)
    rewrite(source, edited)
    assert copy(source, target) == (len(edited), "end") and target.read_bytes() == edited


def test_a_damaged_part_is_not_built_on(source, target):
    copy(source, target, frames=3)
    (part,) = target.parent.iterdir()
    rewrite(part, bytes(2 * CHUNK))
    assert copy(source, target) == (len(CONTENT), "end") and target.read_bytes() == CONTENT


@pytest.mark.parametrize("edited", [CONTENT[::-1] + b"!", CONTENT[:9]], ids=["rewritten", "cut short"])
def test_a_source_that_changes_meanwhile_leaves_the_old_copy(source, target, edited):
    target.parent.mkdir()
    target.write_text("old")
    assert copy(source, target, meanwhile=lambda: rewrite(source, edited))[1] == "failed"
    assert target.read_text() == "old" and os.listdir(target.parent) == ["copy"]


def test_a_log_that_grows_meanwhile_is_copied_as_it_was(source, target):
    assert copy(source, target, meanwhile=lambda: rewrite(source, CONTENT + b"more"))[1] == "end"
    assert target.read_bytes() == CONTENT


def test_copies_to_one_place_take_turns(source, target):
    outcomes = []
    threads = [threading.Thread(target=lambda: outcomes.append(copy(source, target))) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == [(0, "unchanged")] * 5 + [(len(CONTENT), "end")]
    assert target.read_bytes() == CONTENT and os.listdir(target.parent) == ["copy"]


@pytest.mark.parametrize("path", ["./..", "./../x", "/x", "x", "./link/x", "./missing/x", "./", "./."])
def test_a_listing_cannot_name_a_path_outside(tmp_path, source, target, path):
    (tmp_path / "link").symlink_to("elsewhere")
    entries = list_source(str(tmp_path))["entries"]
    with pytest.raises(RefusedError, match="not a path in one of its folders"):
        CopyTarget(str(target), entries | {path: entries["./source"]})


def test_nothing_is_written_through_a_link_at_the_target(tmp_path, target):
    for folder in (tmp_path / "tree/inner", tmp_path / "outside", target):
        folder.mkdir(parents=True)
    for name in ("tree/file", "tree/inner/x"):
        (tmp_path / name).write_text("new")
    (tmp_path / "outside/file").write_text("old")
    (target / "file").symlink_to(tmp_path / "outside/file")
    (target / "inner").symlink_to(tmp_path / "outside")
    with pytest.raises(RefusedError, match="inner is a link, where the source has a folder"):
        copy(tmp_path / "tree", target)
    (target / "inner").unlink()
    copy(tmp_path / "tree", target)
    assert (target / "file").read_text() == "new"
    assert [path.read_text() for path in (tmp_path / "outside").iterdir()] == ["old"]


def test_a_disk_that_is_too_small_is_named_before_the_start(source, target, monkeypatch):
    monkeypatch.setattr(copy_target, "free_bytes", lambda _: CHUNK)
    with pytest.raises(RefusedError, match="needs 1 MB more, and the disk of the node has 0 MB free"):
        copy(source, target)
    assert os.listdir(target.parent) == []
