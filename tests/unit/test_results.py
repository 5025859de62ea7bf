"""From rows to an answer, against pandas and SciPy."""

import csv
import io
import math
import random

import numpy
import pandas
import pytest
import scipy

from fabfile.api.options import Options
from fabfile.errors import InputError
from fabfile.reports.results import plot
from fabfile.reports.results.data import Data
from fabfile.reports.results.query import answer
from fabfile.reports.sweep_report import likely_keys


def row(params, result, status="ok"):
    own = {f"params.{key}": value for key, value in params.items()}
    own |= {f"result.{key}": value for key, value in result.items()}
    return {"run": "r", "name": "-".join(map(str, params.values())), "status": status} | own


def ask(rows, **question):
    return answer(Data(rows), Options("results", **question))


@pytest.fixture(scope="module")
def study():
    draw, rows = random.Random(1), []
    for method in ("slow", "fast"):
        for n in (1000, 10, 100):
            for rep in range(25):
                error = math.nan if draw.random() < 0.1 else 1e6 + draw.gauss(1, 0.3) / n
                status = "failed" if draw.random() < 0.1 else "ok"
                rows.append(
                    row({"method": method, "n": n, "rep": rep}, {"error": error, "hit": rep % 3 == 0}, status)
                )
    return rows


def test_the_statistics_are_those_of_pandas_and_scipy(study):
    found = ask(
        study, by="method,n", field="error", stat="mean,sem,std,median,q2.5,q75,min,max,sum"
    ).to_pandas()
    assert list(zip(found["method"], found["n"], strict=True)) == [
        (m, n) for m in ("slow", "fast") for n in (10, 100, 1000)
    ]
    frame = pandas.DataFrame(study)
    for _, ours in found.iterrows():
        group = frame[(frame["params.method"] == ours["method"]) & (frame["params.n"] == ours["n"])]
        good = group[group["status"] == "ok"]["result.error"]
        expected = {name: good.agg(name) for name in ("mean", "median", "min", "max", "sum", "count")}
        expected |= {"q2.5": good.quantile(0.025), "q75": good.quantile(0.75)}
        expected |= {"nan": good.isna().sum(), "failed": len(group) - len(good)}
        assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-14)
        assert ours["sem"] == pytest.approx(scipy.stats.sem(good, nan_policy="omit"), rel=1e-6)
        assert ours["std"] == pytest.approx(numpy.nanstd(good, ddof=1), rel=1e-6)
    assert found["nan"].sum() > 0 < found["failed"].sum()
    assert found[["count", "nan", "failed"]].to_numpy().sum() == len(study)


def test_groups_with_little_or_nothing_in_them_are_still_shown():
    rows = [
        row({"k": 1}, {"x": 2}),
        row({"k": 2}, {"x": 5}, "timeout"),
        row({"k": 3}, {"x": "text"}),
        row({"k": 4}, {"x": math.inf}),
        row({"k": 4.0}, {"x": 1}),
        row({"k": True}, {"x": True}),
        row({}, {"x": 0}),
    ]
    found = [list(each.values()) for each in ask(rows, by="k").rows]
    assert str(found) == str(
        [
            [1, 2.0, None, 1, 0, 0],
            [True, 1.0, None, 1, 0, 0],
            [2, None, None, 0, 0, 1],
            [3, None, None, 0, 1, 0],
            [4, math.inf, math.nan, 2, 0, 0],
            [None, 0.0, None, 1, 0, 0],
        ]
    )


def test_several_fields_get_their_own_columns_and_groups_sort_by_a_field(study):
    found = ask(study, by="n", sort="error", top=1)
    assert found.columns[:6] == ["n", "error_mean", "error_sem", "error_count", "error_nan", "hit_mean"]
    assert [each["n"] for each in found.rows] == [1000]
    assert ask(study, stat="max", field="n").rows[0]["max"] == 1000


RUNS = [
    row({"n": 10, "opt.lr": 0.1, "batch-size": 2, "m": "a"}, {"loss": 3, "n": 7}),
    row({"n": 100, "opt.lr": 0.2, "batch-size": 4, "m": "b"}, {"loss": 1, "n": 7}),
    row({"n": 200, "opt.lr": 0.2, "batch-size": 4, "m": "`c`"}, {"loss": math.nan}),
    row({"n": 300, "opt.lr": 0.2, "batch-size": 8, "m": "b"}, {"loss": 0}, "failed"),
    row({"n": 400, "opt.lr": 0.3, "batch-size": 8, "m": "b"}, {}, "failed"),
]


@pytest.mark.parametrize(
    ("where", "chosen"),
    [
        ("n >= 100", [100, 200, 300, 400]),
        ("result.n == 7 and not params.n == 10", [100]),
        ("0.1 < opt.lr <= 0.2 and m in ['a', 'b']", [100, 300]),
        ("`batch-size` ** 2 == 16 and m != '`c`'", [100]),
        ("status != 'ok'", [300, 400]),
        ("loss > 2 or n == 400", [10, 400]),
        ("loss == null", [400]),
        ("abs(loss - 1) < 1e-9", [100]),
    ],
)
def test_where_chooses_rows(where, chosen):
    assert [each["n"] for each in ask(RUNS, where=where).rows] == chosen


def test_what_is_left_out_is_counted_and_a_failed_cell_never_wins():
    assert ask(RUNS, where="loss < 2").notes == ["--where left out 2 rows with no value for loss (1 failed)."]
    best = ask(RUNS, sort="loss", top=2)
    assert [each["loss"] for each in best.rows] == [1, 3]
    assert best.notes == ["These are the first 2 of 5. Of the others, 3 failed or have no value for loss."]
    assert [each["n"] for each in ask(RUNS, sort="loss", descending=True).rows][:2] == [10, 100]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"by": "opt.rl"}, "--by: no row has 'opt.rl'. Did you mean 'opt.lr'?"),
        ({"where": "m == b"}, "Put text in quotes"),
        ({"where": "n = 1"}, "Compare with =="),
        ({"where": "m > 1"}, "cannot be worked out for params.m = 'a'"),
        ({"where": "__import__('os')"}, "unknown function"),
        ({"where": "[1 for n in m]"}, "only comparisons"),
        ({"where": "9 ** 9 ** 9 > n"}, "cannot be worked out"),
        ({"where": "9 ** 9 ** 9 > 1"}, "cannot be worked out (math range error)"),
        ({"by": "n", "stat": "meen"}, "Did you mean 'mean'?"),
        ({"by": "n", "stat": "q101"}, "is not known"),
        ({"by": "n", "sort": "node"}, "the table has no column 'node'"),
        ({"top": 0}, "--top: expected a whole number"),
    ],
)
def test_a_wrong_question_is_named(question, message):
    with pytest.raises(InputError) as raised:
        ask(RUNS, **question)
    assert message in str(raised.value)


def test_text_stays_text_in_every_format():
    nasty = r"=1|<b>_x_ $\input{a}%&"
    found = ask(
        [row({"a_b": nasty}, {"x": -1.25e-7}), row({"a_b": "[x]"}, {"x": 12345.678})], by="a_b", stat="mean"
    )
    assert list(csv.reader(io.StringIO(found.text("csv"))))[1][:2] == ["'" + nasty, "-1.25e-07"]
    assert r"=1\|\<b\>\_x\_ \$\\input{a}%\&" in found.text("markdown") and "| a_b " in found.text("markdown")
    assert found.text("latex").splitlines()[2:8] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"a\_b & mean \\",
        r"\midrule",
        r"=1\textbar{}\textless{}b\textgreater{}\_x\_ \$\textbackslash{}input\{a\}\%\&"
        r" & $-1.25 \times 10^{-7}$ \\",
        r"{[}x{]} & $12\,346$ \\",
    ]
    assert "&lt;b&gt;" in found._repr_html_()


def test_the_plot_has_lines_panels_error_bars_and_log_axes():
    rows = [
        row({"n": n, "m": m, "d": d, "rep": rep}, {"e": (scale + rep) / n})
        for n in (10, 100, 1000)
        for m, scale in (("_a", 1), ("$b^$", 3))
        for d in (1, 2)
        for rep in (0, 1)
    ]
    assert likely_keys(Data(rows)) == ["params.n", "params.m", "params.d"]
    found = ask([*rows, row({"n": 10, "m": "_a", "d": 1}, {}, "failed")], by="n,m,d")
    figure = plot.draw(found._plot, plot.Labels())
    assert [(axes.get_title(), axes.get_xscale(), axes.get_yscale()) for axes in figure.axes] == [
        ("d = 1", "log", "log"),
        ("d = 2", "log", "log"),
    ]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_a", r"\$b^\$"]
    line, _, (bars,) = figure.axes[0].containers[1]
    assert line.get_xydata() == pytest.approx(numpy.array([[10, 0.35], [100, 0.035], [1000, 0.0035]]))
    assert bars.get_segments()[0] == pytest.approx(numpy.array([[10, 0.3], [10, 0.4]]))
    assert plot.caption(found._plot) == "mean ± sem; left out: 1 failed row"
    assert b"/Type3" not in found.figure("pdf")
    (axes,) = plot.draw(ask(rows, by="m", stat="median,min,max")._plot, plot.Labels()).axes
    assert (axes.get_xscale(), len(axes.get_xticklabels())) == ("linear", 2)
    assert axes.containers[0][2][0].get_segments()[0] == pytest.approx(numpy.array([[0, 0.001], [0, 0.2]]))


@pytest.mark.parametrize(
    ("values", "is_log"),
    [([1, 2, 4, 8, 16], True), (range(1, 101), False), ([0, 1, 1000], False), ([1, 2, 3], False)],
)
def test_a_log_axis_is_for_positive_values_that_spread_geometrically(values, is_log):
    assert plot.wants_log(values, 16) == is_log
