"""How large a set of settings may be, whether it comes from a file or from a program."""

MAX_DEPTH = 100
MAX_VALUES = 10_000_000
MAX_TEXT_BYTES = 256 * 2**20
"""All keys and texts together. One that is referred to several times counts each time."""

TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH}"


def exceeded_limit(values: int, text_bytes: int) -> str | None:
    if values > MAX_VALUES:
        return f"the limit of {MAX_VALUES:,} values"
    if text_bytes > MAX_TEXT_BYTES:
        return f"the limit of {MAX_TEXT_BYTES >> 20} MB of text"
    return None
