"""How a sweep file's `grace`, `notify` and `pass_env` are read."""

import pytest

from fabfile.config.value import Value
from fabfile.errors import InputError
from fabfile.inventory.inventory import Inventory
from fabfile.protocol.sweep.versions import pool_version_needed
from fabfile.sweep.files import read_sweep_files


def settings_of(**keys):
    (file,) = read_sweep_files([Value.of({"command": "true", **keys}, "sweep")], Inventory(None))
    return file.settings


@pytest.mark.parametrize(
    ("keys", "version"),
    [
        ({"command": "echo {checkpoint}", "params": {"checkpoint": "a.pt"}}, 1),
        ({"command": "echo ${checkpoint} {{checkpoint}}"}, 1),
        ({"env": {"SAVES": "{checkpoint}"}}, 2),
        ({"grace": 0}, 2),
        ({"notify": ["say", "{run}"]}, 2),
        ({"pass_env": "A, B"}, 2),
    ],
)
def test_only_a_sweep_that_uses_them_needs_a_newer_pool(keys, version):
    assert pool_version_needed({"configs": [settings_of(**keys)]}) == version


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"grace": "soon"}, "grace: expected a time"),
        ({"notify": "echo {faild}"}, "notify: unknown placeholder {faild}.*failed"),
        ({"pass_env": ["$TOKEN"]}, r"pass_env: .*without a \$"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        settings_of(**keys)
