"""`results` on real runs."""

import sys

from fabfile import Cluster
from support.fleet import REPOSITORY


def test_several_runs_one_of_them_unfinished_give_one_table_and_a_plot(inside, trace):
    inside.add_node("a", slots=2)
    inside.run("scatter", "--run", "one", "--configs", trace.sweep(4, "[ $i != 3 ] || exit 1"), expect=1)
    inside.run(
        "scatter", "--run", "two", "--detach", "--configs", trace.sweep(4, f"[ $i -lt 2 ] || {trace.gate()}")
    )
    trace.wait_for("start", 8)
    words = ["results", "--run", "one", "two", "--by", "run", "--field", "square"]
    done = inside.run(*words, "--format", "csv", "--stat", "sum", "--plot", "p.pdf")
    assert done.stdout.split() == ["run,sum,count,nan,failed", "one,5.0,3,0,1", "two,1.0,2,0,0"]
    assert "two: 2 of 4 cells have not finished." in done.stderr
    assert (inside.root / "p.pdf").read_bytes().startswith(b"%PDF")
    trace.open()
    run = Cluster().open_run("two")
    run.wait()
    best = inside.run(
        "results", "--where", "i >= 1", "--sort", "square", "--descending", "--top", "2", "--json"
    ).json
    assert [row["square"] for row in best["rows"]] == [9, 4]
    assert run.results(where="i >= 1", sort="square", descending=True, top=2).rows == best["rows"]


def test_without_matplotlib_a_plot_says_how_to_install_it_and_a_report_goes_without(fleet, trace):
    fleet.add_local("a")
    fleet.run("scatter", "--configs", trace.sweep(2))
    code = f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); sys.modules['matplotlib'] = None\n"
    program = [sys.executable, "-c", code + "from fabfile.program import main; main()"]
    done = fleet.run("results", "--by", "i", "--plot", "p.png", program=program, expect=2)
    assert 'pip install ".[plot]"' in done.stderr
    fleet.run("report", program=program)
    assert (
        "There are no plots, because this needs matplotlib"
        in (fleet.root / "results/latest/report.html").read_text()
    )


def test_a_benchmarks_repeats_are_rows_too(fleet):
    fleet.add_local("a", slots=2)
    coordinator = """echo ready; [ {K}{repeat} != 21 ] && echo '{"timing": {"total": {K}{repeat}}}'"""
    designs = [{"K": 1, "repeats": 2}, {"K": 2, "repeats": 2}]
    fleet.write(
        "b.yaml",
        {"coordinator_command": coordinator, "worker_command": "true", "ready": "ready", "designs": designs},
    )
    fleet.run("bench", "--config", "b.yaml", expect=1)
    rows = fleet.run("results", "--by", "K", "--field", "timing.total", "--json").json["rows"]
    assert [(row["K"], row["mean"], row["count"], row["failed"]) for row in rows] == [
        (1, 10.5, 2, 0),
        (2, 20, 1, 1),
    ]
