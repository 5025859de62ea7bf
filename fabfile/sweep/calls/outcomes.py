"""What a finished call returned or raised. Nowhere else is anything from a node unpickled."""

import binascii
import contextlib
import json
import pickle
from os.path import basename
from pathlib import Path
from typing import Any

from ...common.trees import read_plain
from ...errors import CallError, CallTimeoutError
from ...protocol.sweep.calls import RESULT_FILE
from ...protocol.sweep.journal import AttemptRecord


class RemoteTraceback(Exception):
    """The cause of an exception that a call raised, so that Python prints where that happened."""


def result_of(record: AttemptRecord, folder: str) -> Any:
    """For a call that is ok. It raises what unpickling raises."""
    if "pickled" not in record:
        if "last_line" not in record:
            raise CallError(f"{basename(folder)} ended its worker on {record['node']} without returning")
        return json.loads(record["last_line"])
    return pickle.loads(_pickled(record, folder))


def error_of(record: AttemptRecord, folder: str) -> BaseException:
    """For any other call."""
    call, node = basename(folder), record["node"]
    hint = f"See: logs --run {Path(folder).parents[1].name} --cell {call}"
    if record["status"] == "timeout":
        return CallTimeoutError(f"{call} ran past its timeout on {node}, and was ended. {hint}")
    why = record.get("note") or f"its worker ended with exit code {record.get('exit_code')}"
    error: BaseException = CallError(f"{call} failed on {node}: {why}. {hint}")
    if "pickled" in record:
        with contextlib.suppress(Exception):
            text, data = pickle.loads(_pickled(record, folder))
            with contextlib.suppress(Exception):  # its class may exist only on the node
                error = loaded if isinstance(loaded := pickle.loads(data), BaseException) else error
            error.__cause__ = RemoteTraceback(f"in {call} on {node}\n{text.rstrip()}")
    return error


def _pickled(record: AttemptRecord, folder: str) -> bytes:
    if record["pickled"]:
        return binascii.a2b_base64(record["pickled"])
    if not (data := b"".join(read_plain(f"{folder}/{RESULT_FILE}"))):
        raise CallError(f"the result of {basename(folder)} is missing: {record.get('note', f'see {folder}')}")
    return data
