"""The agent as it is shipped: one zip, named by a digest of its sources."""

from __future__ import annotations

import functools
import hashlib
import io
import os

PACKAGE = "fabfleet_agent"
"""The name that the agent is imported under on a node. Its imports are relative, so any other works too."""

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_FOLDERS = ("agent", "common", "protocol", "scheduling")


@functools.cache
def agent_sources() -> dict[str, bytes]:
    """By path within the package, such as `agent/server.py`. They are read once, so all uses agree."""
    sources = {}
    for top in _FOLDERS:
        for folder, subfolders, names in os.walk(os.path.join(_ROOT, top)):
            subfolders[:] = filter(_is_module_folder, subfolders)
            for path in (os.path.join(folder, name) for name in names):
                if path.endswith(".py") and not os.path.basename(path).startswith("."):
                    with open(path, "rb") as file:
                        sources[path[len(_ROOT) + 1 :]] = file.read()
    sources["__init__.py"] = sources.pop("agent/package_init.py")
    return dict(sorted(sources.items()))


def _is_module_folder(name: str) -> bool:
    return not name.startswith((".", "__"))


@functools.cache
def agent_digest() -> str:
    digest = hashlib.sha256()
    for name, source in agent_sources().items():
        digest.update(f"{name}\0{len(source)}\0".encode() + source)
    return digest.hexdigest()[:16]


@functools.cache
def agent_zip(package: str = PACKAGE) -> bytes:
    """The sources under the folder `package`. The same sources always give the same bytes."""
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in agent_sources().items():
            member = zipfile.ZipInfo(f"{package}/{name}")  # dated 1980, whenever it is built
            member.external_attr = 0o644 << 16
            archive.writestr(member, source, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
