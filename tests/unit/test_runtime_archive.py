"""Unpacking a rented job's runtime archive."""

import gzip
import os
import tarfile

import pytest

from fabfile.agent.rental.archive import unpack
from fabfile.common.errors import RefusedError
from support.provider import archive, member

LIMIT = 100_000


def test_files_and_folders_are_unpacked_without_their_owners_or_special_modes(tmp_path):
    folders = [member(name, type=tarfile.DIRTYPE, mode=0) for name in (".", "./top", "top/empty")]
    long_name = "top/deep/" + "é" * 100
    files = [member("top/tool", b"x", mode=0o6777, uid=4321), member(long_name, b"text", mode=0)]
    unpack(archive(*folders, *files), str(tmp_path / "out"), LIMIT)
    tool = (tmp_path / "out/top/tool").stat()
    assert (tool.st_mode & 0o7777, tool.st_uid) == (0o755, os.getuid())
    assert (tmp_path / "out" / long_name).read_text() == "text" and (tmp_path / "out/top/empty").is_dir()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("top/link", {"type": tarfile.SYMTYPE, "linkname": "a"}, "not a plain file or folder"),
        ("top/link", {"type": tarfile.LNKTYPE, "linkname": "top/a"}, "not a plain file or folder"),
        ("top/pipe", {"type": tarfile.FIFOTYPE}, "not a plain file or folder"),
        ("top/device", {"type": tarfile.CHRTYPE}, "not a plain file or folder"),
        ("top/../../escaped", {}, "outside its one top folder"),
        ("{tmp}/escaped", {}, "outside its one top folder"),
        ("second/b", {}, "outside its one top folder"),
        ("loose", {}, "outside its one top folder"),
        ("top/a", {}, "clashes with an earlier name"),
        ("top/a/b", {}, "clashes with an earlier name"),
        ("top/big", {"content": bytes(LIMIT)}, "unpacks to more than"),
        ("top/b", {"pax_headers": {"comment": "x" * LIMIT}}, "unpacks to more than"),
    ],
)
def test_anything_else_is_refused(tmp_path, name, fields, message):
    packed = archive(member("top/a"), member(name.format(tmp=tmp_path), **fields))
    with pytest.raises(RefusedError, match=message):
        unpack(packed, str(tmp_path / "out"), LIMIT)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "out", "top"]


@pytest.mark.parametrize(
    "packed",
    [
        b"<html>",
        gzip.compress(b"text" * 200),
        archive(member("top/a", os.urandom(30_000)))[:20_000],
        archive(),
    ],
    ids=["not gzip", "not tar", "cut short", "empty"],
)
def test_a_damaged_archive_is_refused(tmp_path, packed):
    with pytest.raises(RefusedError, match=r"not a readable .tar.gz|is empty"):
        unpack(packed, str(tmp_path / "out"), LIMIT)
