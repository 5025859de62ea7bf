"""A sweep's `sample`."""

import decimal
import hashlib
import json
import math
import re
import statistics
from collections import Counter

import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from fabfile.config.value import Value
from fabfile.errors import InputError
from fabfile.inventory.inventory import Inventory
from fabfile.sweep.definition.expansion import Sample
from fabfile.sweep.definition.files import read_sweep_files

RANGES = {
    "lr": {"log_uniform": [1e-5, 0.1]},
    "drop": {"uniform": [-0.25, 0.5]},
    "layers": {"integer": [-2, 8]},
    "opt": {"choice": ["adam", None, {"momentum": 0.9}]},
}
both_methods = pytest.mark.parametrize("method", ["random", "halton"])


def draws(count, ranges=RANGES, **keys):
    return Sample(Value.of({"count": count, "ranges": ranges, **keys}, "s")).draws()


def cells(**keys):
    (file,) = read_sweep_files([Value.of({"command": "x", **keys}, "s")], Inventory(None))
    return file.cells


# Runs are resumed by these values. If this test fails, the code is wrong, and the values stay.
PINNED = {
    "random": (
        [(0.00010489, -0.09777, 7, "adam"), (0.034799, -0.1071, 5, None), (7.5671e-05, 0.33923, 1, None)],
        "f24281cf7c44bb84",
    ),
    "halton": (
        [
            (0.013163, 0.17759, -2, "adam"),
            (0.00013163, -0.07241, 7, {"momentum": 0.9}),
            (0.0013163, 0.42759, 3, "adam"),
        ],
        "f4fd1f0b81b99884",
    ),
}


@both_methods
def test_the_draws_never_change(method):
    first, digest = PINNED[method]
    assert [tuple(draw.values()) for draw in draws(3, method=method)] == first
    with decimal.localcontext(decimal.Context(prec=3, rounding=decimal.ROUND_UP, traps=[decimal.Inexact])):
        many = [draws(1000, method=method, seed=7, digits=digits) for digits in (5, 15)]
    assert hashlib.sha256(json.dumps(many).encode()).hexdigest()[:16] == digest


@both_methods
def test_the_distributions_are_those_of_scipy(method):
    drawn = draws(5000, method=method)
    assert (
        scipy.stats.kstest([each["lr"] for each in drawn], scipy.stats.loguniform(1e-5, 0.1).cdf).pvalue
        > 0.01
    )
    assert (
        scipy.stats.kstest([each["drop"] for each in drawn], scipy.stats.uniform(-0.25, 0.75).cdf).pvalue
        > 0.01
    )
    pairs = Counter((each["layers"], str(each["opt"])) for each in drawn)
    assert {layers for layers, _ in pairs} == set(range(-2, 9)) and len(pairs) == 33
    assert scipy.stats.chisquare(list(pairs.values())).pvalue > 0.01
    assert (
        scipy.stats.spearmanr([each["lr"] for each in drawn], [each["drop"] for each in drawn]).pvalue > 0.01
    )


@pytest.mark.parametrize(("dimensions", "count"), [(2, 50), (5, 200), (12, 300)])
def test_halton_is_as_even_as_scipys_and_more_even_than_random(dimensions, count):
    cube = {f"x{at}": {"uniform": [0, 1]} for at in range(dimensions)}

    def typical(points):
        return statistics.median(scipy.stats.qmc.discrepancy(points(seed)) for seed in range(9))

    def ours(method):
        return typical(
            lambda seed: [[*each.values()] for each in draws(count, cube, method=method, seed=seed)]
        )

    assert ours("halton") < 1.25 * typical(
        lambda seed: scipy.stats.qmc.Halton(dimensions, seed=seed).random(count)
    )
    assert ours("halton") < ours("random") / 2


@both_methods
def test_a_higher_count_or_a_further_range_keeps_the_draws_and_another_seed_does_not(method):
    longest = draws(130, method=method)
    for count in (1, 2, 3, 8, 9, 10, 49, 128, 129):
        assert draws(count, method=method) == longest[:count]
    extra = {"extra": {"uniform": [-0.25, 0.5]}}
    wider = draws(130, RANGES | extra if method == "halton" else extra | RANGES, method=method)
    assert all(each.pop("extra") != each["drop"] for each in wider) and wider == longest
    assert not any(each in longest for each in draws(130, method=method, seed=1))


@given(st.sets(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2), st.integers(1, 15))
def test_draws_stay_within_any_bounds(bounds, digits):
    low, high = sorted(bounds)
    ranges = {kind: {kind: [low, high]} for kind in ["uniform", *["log_uniform"] * (low > 0)]}
    values = [value for draw in draws(8, ranges, digits=digits) for value in draw.values()]
    assert all(low <= value <= high and str(value) != "-0.0" for value in values)


@pytest.mark.parametrize("kind", ["uniform", "log_uniform"])
def test_a_narrow_range_has_distinct_values_that_are_still_short(kind):
    values = [draw["x"] for draw in draws(500, {"x": {kind: [1000, 1001]}}, method="halton")]
    assert len(set(values)) == 500 and max(len(str(value)) for value in values) == len("1000.1234")
    assert math.isclose(statistics.mean(values), 1000.5, abs_tol=0.01)


def test_each_draw_is_crossed_with_the_rows_and_the_grid_and_named_by_its_values():
    keys = {"params": {"lr": 1, "n": 3}, "grid": {"fold": [0, 1]}, "cells": [{"data": "a"}, {"data": "b"}]}
    few, more = (cells(**keys, sample={"count": count, "ranges": {"lr": RANGES["lr"]}}) for count in (2, 3))
    assert [cell.params for cell in more] == [
        {"lr": lr, "n": 3, "data": data, "fold": fold}
        for lr, *_ in PINNED["random"][0]
        for data in "ab"
        for fold in (0, 1)
    ]
    assert more[:8] == few
    assert few[1].name == f"sweep_lr={PINNED['random'][0][0][0]}_data=a_fold=1"


def test_beside_expand_newer_keys_are_the_studys_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.py").write_text("def rows(config): return [{'n': config['sample']}]")
    assert [
        cell.params for cell in cells(expand="study.py:rows", sample=5, collect=True, result_file="/x")
    ] == [{"n": 5}]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([0, 1], "sample.ranges.x: expected one of uniform, log_uniform, integer, choice"),
        ({"uniform": [0, 1], "integer": [0, 1]}, "expected one of uniform"),
        ({"log-uniform": [1, 2]}, "Did you mean 'log_uniform'"),
        ({"uniform": [1, 0]}, "x.uniform: expected [low, high], but 1.0 is above 0.0"),
        ({"uniform": [1, 1]}, "both bounds are 1.0"),
        ({"uniform": 1}, "expected two bounds"),
        ({"uniform": [0, 1, 2]}, "expected two bounds"),
        ({"uniform": [0, math.inf]}, "expected a finite number, found 'inf'"),
        ({"uniform": [math.nan, "a"]}, "expected a finite number, found 'nan'"),
        ({"log_uniform": [0, 1]}, "expected a number above 0, found '0'"),
        ({"integer": [0, 1.5]}, "expected a whole number"),
        ({"integer": [0, 2**53 + 1]}, "expected a whole number"),
        ({"choice": []}, "expected a list of one or more values"),
        ({"choice": "a, b"}, "expected a list of one or more values"),
    ],
)
def test_a_bad_range_is_refused(bad, message):
    with pytest.raises(InputError, match=re.escape(message)):
        cells(sample={"count": 1, "ranges": {"x": bad}})


@pytest.mark.parametrize(
    ("sample", "keys", "message"),
    [
        ({"count": None}, {}, "sample: the key 'count' is missing"),
        ({"count": 0}, {}, "sample.count: expected a whole number from 1 up"),
        ({"count": 600_000}, {"grid": {"a": [1, 2]}}, "sample: makes more than the limit"),
        ({"count": 600_000, "ranges": {"x": {"choice": ["x" * 9000]}}}, {}, "sample.ranges.x adds"),
        ({"ranges": {}}, {}, "names no parameter"),
        ({"method": "haltn"}, {}, "Did you mean 'halton'"),
        ({"method": "halton", "ranges": dict.fromkeys(range(101), RANGES["lr"])}, {}, "at most 100 ranges"),
        ({}, {"grid": {"lr": [1]}}, "sets 'lr', which the grid sets too"),
        ({}, {"cells": [{"lr": 1}]}, "sets 'lr', which the sample sets too"),
    ],
)
def test_a_bad_sample_is_refused(sample, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        cells(sample={"count": 1, "ranges": RANGES} | sample, **keys)
