"""Runs an executor's pickled calls in a warm worker. protocol/calls.py describes them.

Every call gets its own copy of its function and arguments, so that what it does to them never reaches the next.
"""

from __future__ import annotations

import binascii
import contextlib
import copy
import errno
import functools
import importlib
import importlib.util
import io
import json
import operator
import os
import pickle
import sys
import time
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from ...protocol.calls import RESULT_FILE, SHARED, CallSettings, Changes, LoggerSetup, Place, reduce_path
from ..folders.watch import Mark, mark_of
from .loading import Loader, ProjectPaths, checksum
from .models import FunctionModel
from .target import Details, failure

_LARGEST_IN_RECORD = 2**14
_LARGEST_IN_ROW = 2**12
_MOST_MODELS = 64
_LOST_WRITE = (
    "the call wrote to a np.memmap, but it has only a copy of that on its node, so the file would stay as it was. "
    "Return the values, and store them in your program. For scratch space, copy the array or open it with mode='c'."
)
_WITHHELD = (
    "This file is no longer sent to the nodes, since its versions have reached 2 GB. "
    "Pass the call the content of this file as an argument"
)


class _LateFiles:
    """Puts newer data into the worker's own folder for one call. What the call leaves alone is taken back."""

    def __init__(self, root: str, shared: str) -> None:
        self._root, self._shared = root, shared
        self._undo: list[tuple[str, str | None, Mark | None]] = []
        """For each path, where what was there has gone, and the mark of what we put there."""

    def put(self, files: Changes) -> None:
        from ...common.files import clone_file

        for path, entry in files.items():
            place, (kind, *details) = self._root, (entry or "-").split()
            for name in path.split("/")[: None if kind == "d" else -1]:
                self._make_own_folder(place := f"{place}/{name}")
            if kind != "d":
                with self._replacing(target := f"{self._root}/{path}"):
                    if kind == "f":
                        clone_file(f"{self._shared}/{details[1]}", target)
                        os.chmod(target, int(details[0]))
                        os.utime(target, (time.time() - 10,) * 2)  # so that any write changes the time

    def _make_own_folder(self, place: str) -> None:
        """Makes `place` a folder of this worker's own. A link, which others share, becomes a folder of links."""
        if os.path.islink(place) or not os.path.isdir(place):
            behind = os.path.realpath(place)
            names = os.listdir(behind) if os.path.isdir(behind) else []
            with self._replacing(place):
                os.mkdir(place)
            for name in names:
                with self._replacing(f"{place}/{name}"):
                    os.symlink(f"{behind}/{name}", f"{place}/{name}")

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[None]:
        aside = f"{self._shared}/aside-{os.urandom(8).hex()}" if os.path.lexists(path) else None
        if aside:
            os.rename(path, aside)
        try:
            yield
        finally:
            self._undo.append((path, aside, mark_of(path)))

    def take_back(self) -> None:
        """Undoes `put`. What the call has written is left to the pool, which collects it and restores the original."""
        while self._undo:
            path, aside, mark = self._undo.pop()
            with contextlib.suppress(OSError):
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
                elif mark_of(path) == mark:
                    os.unlink(path)
            with contextlib.suppress(OSError):
                if aside:
                    os.unlink(aside) if os.path.lexists(path) else os.rename(aside, path)


class _Surroundings:
    """Gives each call its caller's folder, path, modules and set-up. Between calls the worker is in the root."""

    def __init__(self, shared: str, paths: ProjectPaths) -> None:
        self._root, self._paths, self._argv = os.getcwd(), paths, sys.argv.copy()
        self._variables: list[str] = []
        """The variables that we have set."""
        self._place = Place(cwd=".", path=[], modules={}, files={}, withheld=[])
        self.late_files = _LateFiles(self._root, shared)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._place["modules"].get(name)
        if not (file and os.path.isfile(file := os.path.join(self._root, file))):
            return None
        return importlib.util.spec_from_file_location(name, file)

    def enter(self, place: Place) -> None:
        if place["files"]:
            self.late_files.put(place["files"])
        if (cwd := place["cwd"]) != ".":
            if not os.path.isdir(cwd):
                os.makedirs(cwd)
            os.chdir(cwd)
        if place is not self._place:
            self._set_variables(place.get("variables", {}))
            if (loggers := place.get("loggers", {})) != (before := self._place.get("loggers", {})):
                _set_up_logging(loggers, before)
            sys.argv[:] = place.get("argv", self._argv)
            old, self._place = self._folders(self._place), place
            rest = [each for each in sys.path[1:] if each not in old]
            sys.path[1:] = [*self._folders(place), *rest]
            os.environ["PWD"] = os.getcwd()

    def _set_variables(self, variables: dict[str, str]) -> None:
        """Sets those that the node has no value for. A path that only the caller's machine has is left out."""
        while self._variables:
            os.environ.pop(self._variables.pop(), None)
        for name, value in variables.items():
            if f"{value}/".startswith(f"{self._paths.theirs}/"):
                value = self._paths.here(value)
            elif value.startswith("/") and not os.path.isdir(os.path.dirname(value.rstrip("/")) or "/"):
                continue
            if name not in os.environ:
                os.environ[name] = value
                self._variables.append(name)

    def _folders(self, place: Place) -> list[str]:
        return [os.path.normpath(os.path.join(self._root, folder)) for folder in place["path"]]

    def explained(self, error: BaseException) -> BaseException:
        if isinstance(error, FileNotFoundError) and isinstance(error.filename, (str, os.PathLike)):
            with contextlib.suppress(OSError, TypeError):
                if os.path.relpath(error.filename, self._root) in self._place["withheld"]:
                    error.errno, error.strerror = error.args = errno.ENOENT, _WITHHELD
        return error


def _set_up_logging(loggers: dict[str, LoggerSetup], before: dict[str, LoggerSetup]) -> None:
    """Gives the loggers the caller's levels. Wherever the caller's handlers write, ours write to the call's log."""
    import logging

    class Handler(logging.StreamHandler):  # type: ignore[type-arg]
        logger: logging.Logger

        def emit(self, record: logging.LogRecord) -> None:
            # A module that gives its logger a handler does so here too, and no line should come twice.
            if self.logger is logging.root or not any(map(prints, self.logger.handlers)):
                self.stream = sys.stderr
                super().emit(record)

        def format(self, record: logging.LogRecord) -> str:
            try:
                return super().format(record)
            except (KeyError, ValueError):  # the format has a field that a filter of the caller's adds
                return f"{record.levelname}:{record.name}:{record.getMessage()}"

    def prints(handler: logging.Handler) -> bool:
        return handler.name != __name__ and getattr(handler, "stream", None) in (sys.stdout, sys.stderr)

    for name in before:
        logger = logging.getLogger(name)
        logger.setLevel(logging.NOTSET if name else logging.WARNING)
        logger.handlers, logger.propagate = [each for each in logger.handlers if each.name != __name__], True
    for name, setup in loggers.items():
        logger = logging.getLogger(name)
        logger.setLevel(setup["level"])
        logger.propagate = setup["propagates"]
        if setup["handler"]:
            level, form, dates, style = setup["handler"]
            handler = Handler()
            handler.logger, handler.name = logger, __name__
            handler.setFormatter(logging.Formatter(form, dates, style, validate=False))  # type: ignore[arg-type]
            handler.setLevel(level)
            logger.addHandler(handler)


class Runner:
    def __init__(self, settings: CallSettings, run_folder: str) -> None:
        self._shared = os.path.join(run_folder, SHARED)
        self._callers_python = settings["python"]
        self._loader = Loader(settings, self._shared, os.getcwd())
        self._loader.begin()
        # The worker has put the working folder first. The caller's own path decides instead.
        sys.path[0] = os.path.join(self._shared, settings["cloudpickle"])
        self._surroundings, self._usual_place = (
            _Surroundings(self._shared, self._loader.paths),
            settings["place"],
        )
        os.makedirs(self._usual_place["cwd"], exist_ok=True)  # now, so that it is no call's own
        self._places = functools.lru_cache(maxsize=32)(self._read_place)
        self._models: dict[str, FunctionModel | None] = {}
        """By a recent function's part, its model, or None if it must be unpickled each time."""
        # To a call that uses joblib itself, its own slots are the whole machine.
        os.environ.setdefault("LOKY_MAX_CPU_COUNT", os.environ["OMP_NUM_THREADS"].partition(",")[0])

    def __call__(self, call: str, out: str) -> Details:
        loader = self._loader
        try:
            parts = call.split(" ")
            self._surroundings.enter(self._places(parts.pop(0)[1:]) if call[0] == "!" else self._usual_place)
            function = self._load_function(parts[0], out)
            loader.call, arguments = (function, parts, out), loader.load(parts[1], out)
            if values := [loader.load(part, out) for part in parts[2:]]:
                count = len(values) - len(arguments)
                arguments = values[:count], dict(zip(arguments, values[count:]))
            result = function(*arguments[0], **arguments[1])
            for array, before in loader.mapped_arrays:
                if checksum(array) != before:
                    raise ValueError(_LOST_WRITE)
            details = self._returned(result, out)
        except BaseException as error:
            details = self._raised(self._surroundings.explained(error), out)
        self._surroundings.late_files.take_back()
        loader.end_call()
        return {**details, "files": True} if os.access(out, os.F_OK) else details

    def _load_function(self, part: str, out: str) -> Any:
        if not (model := self._models.get(part)):
            function = self._loader.load(part, out)
            is_small = "," not in part and (part[0] != "@" or self._loader.if_small(part))
            if not (is_small and self._loader.is_plain) or part in self._models:
                return function
            if len(self._models) >= _MOST_MODELS:
                self._models.clear()
            if not (model := self._models.setdefault(part, FunctionModel.of(function))):
                return function
        return model.copy()

    def _read_place(self, piece: str) -> Place:
        with self._loader.open(piece.partition(",")[0]) as file:
            place: Place = json.load(file)
        return place

    def _returned(self, result: object, out: str) -> Details:
        paths = self._loader.paths
        if type(result) is str and paths.have_moved:
            result = paths.back(result)
        if _survives_json(result):
            return {"exit_code": 0, "last_line": repr(result) if type(result) is int else json.dumps(result)}
        data = self._dump(result)
        details = {"exit_code": 0, **_outcome(data, out)}
        if len(data) <= _LARGEST_IN_ROW:
            with contextlib.suppress(Exception):  # the row then does without
                text = json.dumps(result, default=_simpler, separators=(",", ":"))
                details["last_line"] = paths.back_in_json(text) if paths.have_moved else text
        return details

    def _raised(self, error: BaseException, out: str) -> Details:
        """The details of a call that raised. The traceback goes as text too, in case the exception cannot be loaded."""
        import traceback

        frames = error.__traceback__
        while frames and _is_ours(frames.tb_frame.f_code):
            frames = frames.tb_next
        details = failure(error.with_traceback(frames))
        text = "".join(traceback.format_exception(type(error), error, frames))
        forms = [_Rebuilt(error, vars(error)), _Rebuilt(error, {}), None]
        for form in [error, *forms] if _can_be_copied(error) else forms:
            with contextlib.suppress(Exception):
                return {**details, **_outcome(pickle.dumps((text, self._dump(form)), 5), out)}
        return details

    def _dump(self, value: object) -> bytes:
        file = io.BytesIO()
        self._picklers[self._loader.paths.have_moved](file, 5).dump(value)
        return file.getvalue()

    @functools.cached_property
    def _picklers(self) -> tuple[Any, Any]:
        """The class that pickles outcomes, and a slower one for a call whose paths have been changed."""
        classes, theirs, paths = self._loader.callers_classes, self._callers_python, self._loader.paths
        ours = "{} {}.{}".format(sys.implementation.name, *sys.version_info[:2])
        base: Any = importlib.import_module("cloudpickle").Pickler

        class Pickler(base):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, type) and value in classes:  # so that it comes back as the caller's own
                    return importlib.import_module("pkgutil").resolve_name, (
                        f"__main__:{value.__qualname__}",
                    )
                if isinstance(value, types.CodeType) and ours != theirs:
                    raise pickle.PicklingError(
                        f"the result holds code of {ours}, which the caller's {theirs} cannot load. "
                        "Return plain data, or set python in hosts.yaml to the caller's version."
                    )
                return reduce_path(value) or super().reducer_override(value)

        class PathPickler(Pickler):
            def persistent_id(self, value: Any) -> str | None:
                return paths.back(value) if type(value) is str and paths.ours in value else None

        return Pickler, PathPickler


def _is_ours(code: types.CodeType) -> bool:
    return (
        os.path.dirname(code.co_filename) == os.path.dirname(__file__)
        or "__tracebackhide__" in code.co_varnames
    )


def _survives_json(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() <= 64
    if type(value) is str:
        return len(value) <= _LARGEST_IN_ROW and value.isascii()
    return value is None or type(value) in (float, bool)


def _simpler(value: Any) -> Any:
    return vars(value) if hasattr(value, "__dataclass_fields__") else value.tolist()


def _outcome(data: bytes, out: str) -> Details:
    if len(data) <= _LARGEST_IN_RECORD:
        return {"pickled": binascii.b2a_base64(data, newline=False).decode()}
    os.makedirs(out, exist_ok=True)
    with open(os.path.join(out, RESULT_FILE), "wb") as file:
        file.write(data)
    return {"pickled": ""}


def _can_be_copied(error: BaseException) -> bool:
    """Whether pickle can rebuild the exception. It calls the class with `args`, which many do not expect."""
    try:
        return str(copy.copy(error)) == str(error)
    except Exception:
        return False


class _Rebuilt:
    """Unpickles as an exception that is made without its constructor."""

    def __init__(self, error: BaseException, attributes: dict[str, Any]) -> None:
        self._error = error
        self._attributes = attributes

    def __reduce__(self) -> tuple[Any, ...]:
        kind, args = type(self._error), self._error.args
        return operator.methodcaller("__new__", kind), (kind,), {**self._attributes, "args": args}
