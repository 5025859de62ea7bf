"""Compares what a release gave with what today's code gives. Today's may have more, but never less."""


def differences(old, new, at=""):
    """The places where `new` lacks a value of `old`, or has another."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{at}.{key} is missing" for key in old if key not in new]
        return missing + [
            d for key in old if key in new for d in differences(old[key], new[key], f"{at}.{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [d for n, item in enumerate(old) for d in differences(item, new[n], f"{at}[{n}]")]
    return [] if old == new else [f"{at} was {old!r}, and is {new!r}"]


def fields(document, at=""):
    """Each field's path, and its type unless it is null. The items of a list count as one."""
    if document is None:
        return {at}
    found = {at, f"{at}: {'number' if type(document) in (int, float) else type(document).__name__}"}
    if isinstance(document, dict):
        return found.union(*(fields(value, f"{at}.{key}") for key, value in document.items()))
    if isinstance(document, list):
        return found.union(*(fields(item, f"{at}[]") for item in document))
    return found


def files_under(folder, *patterns):
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def counts(document):
    return [document[key] for key in ("total", "ok", "failed", "running", "queued")]
