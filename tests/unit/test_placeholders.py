import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabfile.common.command import fill_command
from fabfile.config.placeholders import as_text, compile_command
from fabfile.config.value import Value
from fabfile.errors import InputError


def output(command, shell="sh", **values):
    argv = fill_command(compile_command(Value(command, "test"), values).spec, values)
    done = subprocess.run(
        [shutil.which(shell), *argv[1:]], capture_output=True, env={"HOME": "/h", "PATH": "/bin"}
    )
    assert not done.stderr
    return done.stdout.decode()


POSITIONS = {
    "printf %s {v}": "V",
    "printf %s a{v}b{v}": "aVbV",
    "printf %s 'a {v} b'": "a V b",
    'printf %s "a {v} b"': "a V b",
    """printf %s "it's {v}" 'a "{v}"'""": 'it\'s Va "V"',
    'printf %s "$(printf %s. {v})"': "V.",
    "printf %s \"$(printf %s. '{v}')\"": "V.",
    'printf %s "$(case x in x) printf %s. {v};; esac)"': "V.",
    'printf %s "${UNSET:-{v}}"': "V",
    "printf %s \\{v}": "V",
    'printf %s "\\{v}"': "\\V",
    "printf %s \\'{v}": "'V",
    "# it's a comment {unknown}\nprintf %s {v}": "V",
    "cat <<'E' >/dev/null\nit's\nE\nprintf %s {v}": "V",
    "f() { printf %s {v}; }; set -- x; f $((1 << 2))": "V",
}


@pytest.mark.parametrize("command", POSITIONS)
@settings(max_examples=15)
@given(st.text(" \t\n'\"\\$`(){}*?~#;&|<>!=-aé数", max_size=12), st.sampled_from(["sh", "bash"]))
def test_a_value_is_text_wherever_it_stands(command, value, shell):
    assert output(command, shell, v=value) == POSITIONS[command].replace("V", value)


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("echo ${HOME} ${v}", "/h\n"),
        ("echo a b | awk '{print $2}'", "b\n"),
        ("echo {{v}} {} {1} '{\"k\": {v}}' {a,b}x", '{v} {} {1} {"k": 7} {a,b}x\n'),
    ],
)
def test_other_braces_are_left_to_the_shell(command, printed):
    assert output(command, v="7") == printed


def test_a_parameter_with_a_dash_or_dot_in_its_name_works():
    assert output("echo {a-b} {m.lr} {not-one}", **{"a-b": "1", "m.lr": "2"}) == "1 2 {not-one}\n"


@pytest.mark.parametrize(
    "command",
    [
        "echo $(({v} + 1))",
        "echo `echo {v}`",
        'echo "`echo {v}`"',
        "cat <<E\n{v}\nE",
        "cat <<-'E'\n\t{v}\n\tE",
    ],
)
def test_a_placeholder_is_refused_where_a_shell_could_run_it(command):
    with pytest.raises(InputError, match="stands inside"):
        output(command, v="1")


def test_an_unknown_name_gets_the_nearest_one():
    with pytest.raises(InputError, match=r"unknown placeholder \{sead\}. Did you mean 'seed'"):
        output("echo {sead}", seed="1")


def test_other_types_arrive_as_json():
    values = [True, None, 0.001, [1, "é"], {"a": False}]
    assert list(map(as_text, values)) == ["true", "null", "0.001", '[1, "é"]', '{"a": false}']
