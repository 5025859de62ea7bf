"""Formulas, Monte Carlo errors, pairs and the layout of tables, against NumPy, SciPy and simulation."""

import math
import subprocess

import numpy
import pytest
import scipy

from fabfile.api.options import Options
from fabfile.errors import InputError
from fabfile.reports.results import plot
from fabfile.reports.results.data import Data
from fabfile.reports.results.query import answer
from fabfile.reports.results.statistics import error_of, value_of
from fabfile.runs.flat_rows import HOLDS
from support.fleet import REPOSITORY
from support.waiting import need


def row(params, result, status="ok", **others):
    own = {f"params.{key}": value for key, value in params.items()}
    own |= {f"result.{key}": value for key, value in result.items()}
    return {"run": "r", "name": "-".join(map(str, params.values())), "status": status} | own | others


def ask(rows, **question):
    return answer(Data(rows), Options("results", **question))


def lines(found, format="table"):
    return [line.rstrip() for line in found.text(format).splitlines()]


@pytest.fixture(scope="module")
def study():
    """Both methods see the same 200 samples of each size, whose true centre is 1."""
    draw, rows = numpy.random.default_rng(1), []
    for n in (10, 1000):
        for rep, sample in enumerate(draw.normal(1, 1, (200, n))):
            for method in ("mean", "median"):
                result = {"est": float(getattr(numpy, method)(sample)), "se": float(scipy.stats.sem(sample))}
                rows.append(row({"method": method, "n": n, "rep": rep, "truth": 1}, result, seed=n + rep))
    return rows


def column(rows, key, method, n=10):
    return numpy.array([r[key] for r in rows if (r["params.method"], r["params.n"]) == (method, n)])


MEASURES = "bias=mean(error), empse=std(est), mse(error), rmse(error), coverage=mean(abs(error) < 1.96 * se)"


def test_the_measures_and_their_errors_are_those_of_morris_white_and_crowther(study):
    ours = ask(study, by="n,method", field="error=est - truth", stat=MEASURES, mcse=True).rows[1]
    error, se = column(study, "result.est", "median") - 1, column(study, "result.se", "median")
    mse, covered, empse = numpy.mean(error**2), numpy.mean(abs(error) < 1.96 * se), error.std(ddof=1)
    expected = {
        "bias": (error.mean(), scipy.stats.sem(error)),
        "empse": (empse, empse / math.sqrt(2 * 199)),
        "mse(error)": (mse, scipy.stats.sem(error**2)),
        "rmse(error)": (math.sqrt(mse), scipy.stats.sem(error**2) / 2 / math.sqrt(mse)),
        "coverage": (covered, math.sqrt(covered * (1 - covered) / 200)),
    }
    for name, figures in expected.items():
        assert (ours[name], ours[f"{name}_mcse"]) == pytest.approx(figures, rel=1e-12), name


@pytest.mark.parametrize("stat", ["mean", "sum", "sem", "std", "rmse", "mse", "median", "q10"])
@pytest.mark.parametrize("is_paired", [False, True])
def test_an_error_is_how_much_its_statistic_varies_between_studies(stat, is_paired):
    draw = numpy.random.default_rng(2)
    first = draw.normal(0.3, 1, (300, 100))
    second = 1.1 * first + draw.normal(0, 0.5, first.shape)
    studies = [(a.tolist(), b.tolist() if is_paired else None) for a, b in zip(first, second, strict=True)]
    spread = numpy.std([value_of(stat, *each) for each in studies], ddof=1)
    claimed = math.sqrt(numpy.mean([error_of(stat, *each) ** 2 for each in studies[:100]]))
    is_quantile = stat in ("median", "q10")  # a bootstrap overstates its error in a study this small
    assert 0.9 < claimed / spread < (1.25 if is_quantile else 1.1)


@pytest.mark.parametrize("stat", ["min", "median", "max"])
def test_the_error_of_a_quantile_is_that_of_scipys_bootstrap(stat):
    values = numpy.random.default_rng(3).exponential(size=101)
    drawn = scipy.stats.bootstrap(
        [values], getattr(numpy, stat), method="percentile", rng=4, n_resamples=4000
    )
    assert error_of(stat, values.tolist()) == pytest.approx(drawn.standard_error, rel=0.07)


def test_versus_gives_the_differences_of_a_paired_t_test_and_of_the_rmses(study):
    found = ask(study, by="n", field="error=est - truth", stat="mean,rmse", versus="method=mean", mcse=True)
    own, other = (column(study, "result.est", method) - 1 for method in ("median", "mean"))
    ours = found.rows[0]
    assert [(each["n"], each["method"]) for each in found.rows] == [(10, "median"), (1000, "median")]
    assert ours["mean"] / ours["mean_mcse"] == pytest.approx(scipy.stats.ttest_rel(own, other).statistic)
    assert ours["rmse"] == pytest.approx(math.sqrt(numpy.mean(own**2)) - math.sqrt(numpy.mean(other**2)))
    assert found.notes == []


def test_a_row_is_paired_only_with_an_ok_row_of_its_own_data():
    def cell(method, n, rep, x, status="ok", **own):
        return row({"method": method, "n": n, "rep": rep, **own}, {"x": x}, status, seed=rep)

    rows = [cell("ols", 1, 0, 10), cell("ols", 1, 1, 20), cell("ols", 1, 2, 30, "failed")]
    rows += [cell("lasso", 1, rep, 10 * rep + 10 + k, penalty=k) for k in (1, 2) for rep in (2, 1, 0)]
    rows.append(cell("lasso", 2, 0, 99, penalty=1))  # it has the seed of an ols row, but another n
    found = ask(rows, by="penalty", versus="method=ols")
    assert [(each["mean"], each["sem"], each["count"]) for each in found.rows] == [(1, 0, 2), (2, 0, 2)]
    assert found.notes == [
        "--versus left out 3 rows that no ok row of method = ols matches in run, n, rep, seed."
    ]


def test_replicates_pair_by_their_seeds_and_rows_without_shared_seeds_by_their_parameters():
    twins = [
        row({"m": m}, {"x": seed + (m == "b")}, seed=seed)
        for m, seed in zip("aaabb", (5, 6, 7, 7, 6), strict=True)
    ]
    assert ask(twins, versus="m=a").rows == [
        {"m": "b", "mean": 1, "sem": 0, "count": 2, "nan": 0, "failed": 0}
    ]
    folds = [row({"lr": lr, "fold": k}, {"x": k + lr}, seed=k + lr) for lr in (0.5, 1.25) for k in range(3)]
    found = ask(folds, versus="lr=5e-1")
    assert (found.rows[0]["mean"], found.rows[0]["sem"]) == (0.75, 0)
    assert "seed_by" in found.notes[0]


def test_formulas_have_names_that_other_flags_and_later_formulas_know():
    rows = [
        row({"k": k}, {"a,b": k, "f(x)": 2, "low": low, "max": high})
        for k, low, high in [(0, 0, 5), (1, 2, 5), (2, math.nan, 5), (3, 0, None)]
    ]
    fields = [
        "sum=`a,b` + `f(x)`, big=max(sum, 3) > 3",
        "f(x)",
        "in=low <= k <= max",
        "1 / k",
        "lost=low == null",
    ]
    found = ask(rows, field=fields, where="sum < 9", sort="sum", descending=True)
    assert [[each[name] for name in found.columns[3:]] for each in found.rows] == [
        [5, True, 2, None, 1 / 3, False],
        [4, True, 2, None, 0.5, True],
        [3, False, 2, False, 1, False],
        [2, False, 2, True, None, False],
    ]
    assert found.notes == ["1 / k cannot be worked out for 1 row, such as 0: division by zero."]
    assert [each["count"] for each in ask(rows, field=fields[0], by="big", stat="mean(sum)").rows] == [2, 2]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"field": "e=est - trth"}, "--field: unknown name 'trth'. Did you mean 'truth'?"),
        ({"field": "e=est ^ 2"}, "write ** for a power"),
        ({"field": "e=method * 2"}, "method * 2 cannot be worked out for mean-10-0-1"),
        ({"field": "e=open('x')"}, "unknown function 'open'"),
        ({"stat": "meen(est)"}, "Did you mean 'mean'?"),
        ({"stat": "mean,mcse"}, "Add --mcse."),
        ({"versus": "method"}, "as in method=ols"),
        ({"versus": "method=medain"}, "Did you mean 'median'?"),
        ({"versus": "method=mean", "where": "method == 'mean'"}, "every chosen row has method = mean"),
        ({"across": "rep"}, "--across would make 200 columns"),
    ],
)
def test_a_wrong_question_is_named(study, question, message):
    with pytest.raises(InputError) as raised:
        ask(study, **question)
    assert message in str(raised.value)


def with_errors(*figures):
    """Two rows for each, whose mean and standard error are these."""
    return [row({"k": k}, {"x": x + sign * se}) for k, (x, se) in enumerate(figures) for sign in (-1, 1)]


def test_the_error_chooses_the_digits_and_the_points_line_up():
    found = ask(with_errors((0.94712, 0.0052), (-12.3456, 0.41), (-0.0001, 0.014), (1, 0)), by="k")
    assert lines(found)[2:6] == [
        "  0    0.947 (0.005)",
        "  1  -12.35   (0.41)",
        "  2    0.000 (0.014)",
        "  3    1.000 (0.000)",
    ]
    texts = [ask(with_errors(each), by="k").shown()[1][0][1] for each in [(123456, 340), (1.2345e-9, 3e-11)]]
    assert texts == ["123,500 (300)", "1.23e-09 (3e-11)"]


def test_an_error_that_comes_only_from_rounding_chooses_no_digits():
    assert ask(with_errors((-0.5, 1e-16)), by="k").shown()[1][0][1] == "-0.5 (0)"


def test_a_list_of_rows_marks_the_stale_ones():
    rows = [row({"k": k}, {"x": 1}) | {"stale": k == 1} for k in range(2)]
    assert [each["stale"] for each in ask(rows).rows] == [False, True]
    assert "stale" not in ask(rows[:1]).columns


def test_across_makes_columns_and_counts_appear_once_and_only_where_they_differ():
    rows = [
        row({"n": n, "m": m, "rep": rep}, {"x": n + rep, "y": rep})
        for n in (1, 2)
        for m in "ab"
        for rep in range(3)
    ]
    question = {"by": "n", "across": "m", "stat": "max"}
    assert lines(ask(rows, **question)) == [
        "       x max    x max    y max    y max",
        "  n        a        b        a        b",
        "---  -------  -------  -------  -------",
        "  1        3        3        2        2",
        "  2        4        4        2        2",
        "",
        "Each figure is of 3 rows.",
    ]
    assert ask(rows[:-4] + rows[-3:-1], **question).shown()[0][5:] == ["count"]
    found = ask([*rows[:-1], rows[-1] | {"status": "failed"}], **question)
    assert found.shown()[0][5:] == ["count: b", "failed: b"]
    assert found.shown()[2] == "Each figure is of 3 rows, unless it has a count."
    assert found.rows[1]["x_max_b"] == 3 and found.rows[1]["y_count_b"] == 2
    assert ask(rows[:-3], **question).shown()[1][1] == ["2", "4", "", "2", ""]


def test_a_half_redone_group_uses_only_its_new_rows_and_says_so():
    rows = [row({"m": "a"}, {"x": x}, **{HOLDS: holds}) for x, holds in [(1, 0b10), (5, 0b100), (7, 0b100)]]
    rows += [row({"m": "b"}, {"x": 2}, **{HOLDS: 0b10})]
    found = ask(rows, by="m")
    assert [each["mean"] for each in found.rows] == [6, 2]
    assert "Only the new rows count in 1 group, which leaves out 1 stale row." in found.notes[0]
    runs = [row({}, {"x": 1}, run="old", stale=True, **{HOLDS: 0b10}), row({}, {"x": 5}, run="new")]
    assert [each["mean"] for each in ask(runs, stat="mean").rows + ask(runs, by="run").rows] == [5, 1, 5]


def test_bars_that_would_overlap_stand_side_by_side_beside_a_reference_line(study, tmp_path):
    def places(found, labels):
        figure = plot.draw(found._plot, labels)
        figure.draw_without_rendering()
        drawn = [each[0] for each in figure.axes[0].containers]
        return figure, [line.get_transform().transform(line.get_xydata())[0, 0] for line in drawn]

    found = ask(study, by="n", across="method", field="est")
    labels = plot.read_labels(found._plot, "Centres", "size", "estimate", {"est": 1.5})
    figure, (left, right) = places(found, labels)
    (axes,) = figure.axes
    assert right - left > 4
    assert (figure.get_suptitle(), axes.get_xlabel(), axes.get_ylabel()) == ("Centres", "size", "estimate")
    assert list(axes.lines[-1].get_ydata()) == [1.5, 1.5] and axes.get_ylim()[1] > 1.5
    apart = ask(study, by="n,method", field="x=est + 9 * (method == 'mean')")
    assert len(set(places(apart, plot.Labels())[1])) == 1
    with pytest.raises(InputError, match="does not show 'bias'"):
        found.plot(tmp_path / "p.pdf", reference="bias=0")


@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs}"])
def test_the_latex_compiles(study, tmp_path, preamble):
    unpacked = REPOSITORY / ".venv/tex/pdflatex"
    program = unpacked if unpacked.exists() else need("pdflatex")
    names = [
        "[a]_b",
        "*50% & #1",
        r"\input{x}$^~",
        'λ ≥ 2 "é" Š',
        "中文 🙂 ą",
        "a\n\nb",
        "",
        None,
        True,
        [1, {"a": 2}],
    ]
    values = [1e-30, -1e30, math.inf, math.nan, 12345.678, 0, -0.5, 1, None, 2]
    odd = [
        row({"%a_b": name, "m": m}, {"x_{": x and x * scale})
        for name, x in zip(names, values, strict=True)
        for m, scale in [("_$", 1), ("_$", 1.1), ("σ", 1)]
    ]
    tables = [
        ask(study, by="n", across="method", field="error=est - truth", stat=MEASURES, mcse=True),
        ask(odd),
        ask(odd, by="%a_b", across="m"),
        ask(odd, by="%a_b", versus="m=σ", stat="median,std", mcse=True),
    ]
    body = "\n\n".join(each.text("latex") for each in tables)
    start = rf"\documentclass{{article}}{preamble}\begin{{document}}"
    (tmp_path / "t.tex").write_text(f"{start}\n{body}\n\\end{{document}}\n", encoding="utf-8")
    # A DVI file needs only the fonts' measures. A small TeX lacks some of their shapes.
    words = [
        program,
        "-output-format=dvi",
        "-interaction=nonstopmode",
        "-halt-on-error",
        "-no-shell-escape",
        "t.tex",
    ]
    done = subprocess.run(
        words, cwd=tmp_path, capture_output=True, errors="replace", stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout
    assert "Missing character" not in (tmp_path / "t.log").read_text(errors="replace")
    assert (tmp_path / "t.dvi").stat().st_size > 1000
