"""How large settings and commands may be, whether they come from a file or from a program."""

MAX_DEPTH = 100
MAX_VALUES = 10_000_000
MAX_TEXT_BYTES = 256 * 2**20
"""All keys and texts together. One that is referred to several times counts each time."""
MAX_ARGUMENT_BYTES = 128 * 2**10 - 1
"""What Linux takes as one argument or one `NAME=value`. A string command is one argument."""
MAX_COMMAND_BYTES = 2 * 2**20
"""All of those together, under the usual limit on the stack."""

TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH}"


def exceeded_limit(values: int, text_bytes: int) -> str | None:
    if values > MAX_VALUES:
        return f"the limit of {MAX_VALUES:,} values"
    if text_bytes > MAX_TEXT_BYTES:
        return f"the limit of {MAX_TEXT_BYTES >> 20} MB of text"
    return None


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def too_long(what: str, size: int, limit: int = MAX_ARGUMENT_BYTES) -> str:
    return (
        f"{what} is {size:,} bytes long, and Linux starts no program with more than {limit:,}. "
        "Put the long text in a file of the project, and pass its path."
    )
