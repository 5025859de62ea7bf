"""Merges the files that `outputs` names into one folder. Where two nodes' files differ, both are kept."""

import contextlib
import filecmp
import itertools
import json
import os
from collections import defaultdict
from pathlib import Path, PurePosixPath

from ..common.files import append_whole, safe_name, whole_lines
from ..common.trees import shown_name
from ..errors import Say
from ..protocol.sweep.delivery import KnownOutputs
from ..runs.folder import RunFolder, open_for
from .receiver import NOT_STORABLE

_CONFLICTS_SHOWN = 5


class Outputs:
    """state/outputs.jsonl has a line for each file taken: path, source, copy of the code, signature, name here."""

    def __init__(self, run: RunFolder, say: Say) -> None:
        self._folder = run.path / "outputs"
        self._say = say
        self._fd = open_for(self, run.state / "outputs.jsonl", os.O_RDWR | os.O_CREAT)
        self._end = 0
        self._conflicts = self._refusals = 0
        self._stored: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
        self._signatures: dict[str, dict[str, str]] = defaultdict(dict)
        for line in whole_lines(self._fd, 0):
            self._end += len(line) + 1
            with contextlib.suppress(ValueError):  # a power cut left this line
                self._note(*json.loads(line))

    def _note(self, path: str, source: str, copy: str, signature: str, name: str) -> None:
        self._stored[path][source, copy] = name
        self._signatures[source][f"{copy}/{path}"] = signature

    def known(self, source: str) -> KnownOutputs:
        return dict(self._signatures.get(source, {}))

    def take(self, fetched: str, source: str, copy: str, path: str, signature: str) -> None:
        try:
            self._take(fetched, source, copy, path, signature)
        except OSError as error:
            if error.errno not in NOT_STORABLE:
                raise
            self.say_not_fetched(source, path, f"{error.strerror} on this machine")

    def say_not_fetched(self, source: str, path: str, why: str) -> None:
        self._refusals += 1
        if self._refusals <= _CONFLICTS_SHOWN:
            more = " Further ones are not listed." if self._refusals == _CONFLICTS_SHOWN else ""
            self._say(f"{source}: its output {shown_name(path)} was not fetched: {why}.{more}")

    def _take(self, fetched: str, source: str, copy: str, path: str, signature: str) -> None:
        versions = self._stored[path]
        previous = versions.get((source, copy))
        others = sorted({name for origin, name in versions.items() if origin != (source, copy)})
        name = next((other for other in others if self._equals(fetched, other)), None)
        if name is None:
            name = previous if previous and previous not in others else self._free_name(path, source, others)
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(fetched, self._folder / name)
        else:
            os.unlink(fetched)
        self._record(path, source, copy, signature, name)
        if previous and previous != name and previous not in others:
            self._retire(path, previous, name)

    def _record(self, path: str, source: str, copy: str, signature: str, name: str) -> None:
        line = json.dumps([path, source, copy, signature, name]).encode() + b"\n"
        append_whole(self._fd, line, self._end)
        self._end += len(line)
        self._note(path, source, copy, signature, name)

    def _retire(self, path: str, previous: str, name: str) -> None:
        """A file that was fetched half-written has turned out the same as another node's."""
        if previous != path:
            (self._folder / previous).unlink(missing_ok=True)
            return
        os.replace(self._folder / name, self._folder / path)
        for (source, copy), stored in list(self._stored[path].items()):
            if stored == name:
                self._record(path, source, copy, self._signatures[source][f"{copy}/{path}"], path)

    def _equals(self, fetched: str, name: str) -> bool:
        filecmp.clear_cache()
        return (self._folder / name).is_file() and filecmp.cmp(fetched, self._folder / name, shallow=False)

    def _free_name(self, path: str, source: str, others: list[str]) -> str:
        if not others and self._is_free(self._folder / path):
            return path
        plain = PurePosixPath(path)
        folder = plain.parent if self._is_free(self._folder / plain.parent / "\1") else PurePosixPath()
        tags = (safe_name(source) + (f"-{count}" if count > 1 else "") for count in itertools.count(1))
        names = (str(folder / f"{plain.stem}.{tag}{plain.suffix}") for tag in tags)
        name = next(name for name in names if self._is_free(self._folder / name))
        self._conflicts += 1
        if self._conflicts <= _CONFLICTS_SHOWN:
            more = " Further ones are kept likewise." if self._conflicts == _CONFLICTS_SHOWN else ""
            self._say(
                f"{source}: its {shown_name(path)} differs from one already here, "
                f"so it is kept as outputs/{shown_name(name)}.{more}"
            )
        return name

    @staticmethod
    def _is_free(path: Path) -> bool:
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError) as error:
            return isinstance(error, FileNotFoundError)
        return False
