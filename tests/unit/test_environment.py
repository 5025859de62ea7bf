"""A variable that names itself extends the value beneath it, in Python and in sh alike."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabfile.common.environment import combine, exports, extended, resolve

HOME = "/home/a b"


@pytest.fixture(autouse=True)
def home(monkeypatch):
    monkeypatch.setenv("HOME", HOME)


def in_shell(env, beneath, shell="/bin/sh"):
    show = f"exec {sys.executable} -IS -c 'import json, os; print(json.dumps(os.environ[\"V\"]))'"
    done = subprocess.run(
        [shell, "-uc", exports(env) + show], env={"HOME": HOME, **beneath}, capture_output=True
    )
    assert not done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("value", "beneath", "wanted"),
    [
        ("~/bin:$V", "/x:/y", f"{HOME}/bin:/x:/y"),
        ("${V}:~:$HOME/a:${HOME}", "/x", f"/x:{HOME}:{HOME}/a:{HOME}"),
        ("/a:$V:/b", None, "/a:/b"),
        ("$V:/b", "", "/b"),
        ("~:$V", None, HOME),
        ("$V", None, ""),
        ("$V -O2", "-g", "-g -O2"),
        ("/a~/b:$V", "~/x:$V", "/a~/b:~/x:$V"),
        ("~no-such-user/a:$V", "/x", "~no-such-user/a:/x"),
        ("$(echo run):`id`:$OTHER:'\\:$V", '* "', "$(echo run):`id`:$OTHER:'\\:* \""),
        ("~/bin", "/x", "~/bin"),
        ("$VALUE:$HOME:${V:-x}", "/x", "$VALUE:$HOME:${V:-x}"),
    ],
)
def test_a_value_is_extended_only_if_it_names_itself(value, beneath, wanted):
    base = {} if beneath is None else {"V": beneath}
    assert resolve({"V": value}, base) == {"V": wanted}
    assert in_shell({"V": value}, base) == in_shell({"V": value}, base, "/bin/bash") == wanted


def test_another_users_home_is_found_in_both_forms():
    env = {"V": "~root/a b:$V"}
    assert in_shell(env, {}) == resolve(env, {})["V"] != "~root/a b"


def test_home_survives_when_the_layer_beneath_is_literal():
    env = combine({"V": "/usr/bin"}, {"V": "~/a:$V"}, {"V": "$V:/z"})
    assert in_shell(env, {"V": "/login"}) == resolve(env, {"V": "/login"})["V"] == f"{HOME}/a:/usr/bin:/z"


_extending = st.lists(st.sampled_from(["~/a", "~", "/b", "$V", "${V}"]), max_size=3).map(
    lambda parts: ":".join([*parts, "$V", *parts[:1]])
)
_layer = st.one_of(_extending, st.sampled_from(["", "/c", "/c:/d"])).map(lambda value: {"V": value})


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(_layer, min_size=1, max_size=4), st.sampled_from([{}, {"V": ""}, {"V": "/x:/y"}]))
def test_combined_layers_have_the_effect_of_each_in_turn(layers, beneath):
    assert extended(beneath, combine(*layers)) == extended(beneath, *layers)
