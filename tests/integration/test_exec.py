import pytest

from support.waiting import wait_until


@pytest.mark.parametrize("kind", ["fleet", "lan"])
def test_identical_output_is_folded_under_a_range(request, kind):
    fleet = request.getfixturevalue(kind)
    fleet.add_nodes(n1=1, n2=1, n3=1)
    done = fleet.run(
        "exec", "--cmd", "if [ {node} = n3 ]; then echo odd >&2; exit 255; fi; echo same", expect=1
    )
    assert done.stdout == "== n[1-2] ==\nsame\n== n3 (exit 255) ==\nodd\n"


def test_words_after_two_dashes_arrive_as_typed(fleet):
    fleet.add_nodes(a=1)
    words = ["a b", "{node}", "$(id)", "it's", "--json", ""]
    done = fleet.run("exec", "--json", "--", "printf", "[%s]", *words)
    assert done.json["nodes"][0]["output"] == "".join(f"[{word}]" for word in words)


def test_it_runs_in_the_workdir_with_the_nodes_python_and_env(fleet):
    server = fleet.add_node("a", env={"WORD": "x  '$y'"}, python="~/py thon")
    (server.home / "py thon").symlink_to("/usr/bin/python3")
    fleet.run("sync")
    done = fleet.run("exec", "--json", "--cmd", 'pwd; echo "$WORD"; echo {python}')
    assert done.json["nodes"][0]["output"] == f"{fleet.workdir('a')}\nx  '$y'\n{server.home}/py thon\n"


def test_control_codes_in_output_are_shown_not_obeyed(fleet):
    fleet.add_local("a")
    assert "\\x1b[2Jx" in fleet.run("exec", "--cmd", r"printf '\033[2Jx'").stdout


STUBBORN = "trap '' TERM; sleep 600 & echo $! > ~/started; wait"


def test_ctrl_c_ends_the_command_on_the_nodes(fleet):
    (server,) = fleet.add_nodes(a=1)
    running = fleet.start("exec", "--cmd", STUBBORN)
    wait_until((server.home / "started").exists)
    running.interrupt()
    running.finish(130)
    fleet.assert_no_processes()


def test_a_timeout_ends_the_command_on_the_nodes(fleet):
    fleet.add_nodes(a=1)
    assert "ended after 1 s" in fleet.run("exec", "--cmd", STUBBORN, "--timeout", "1s", expect=1).stderr
    fleet.assert_no_processes()
