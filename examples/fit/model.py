"""Logistic regression by Newton's method, on data that any process can generate for itself."""

# ruff: noqa: B905  (a node may have Python 3.9, whose zip has no `strict`)

import math
import random

BLOCK = 250
"""Rows come in blocks with a seed each, so that the data is the same however it is shared out."""


def make_rows(seed, features, blocks):
    truth = [(-1) ** column / (1 + column) for column in range(features)]
    rows = []
    for block in blocks:
        draw = random.Random(f"{seed}-{block}")
        for _ in range(BLOCK):
            x = [1.0, *(draw.gauss(0, 1) for _ in range(features - 1))]
            rows.append((x, float(draw.random() < chance(truth, x))))
    return rows


def chance(weights, x):
    return 1 / (1 + math.exp(-sum(w * value for w, value in zip(weights, x))))


def derivatives(weights, rows):
    """The log-likelihood's negative Hessian, with its gradient as a last column. Both add up over rows."""
    matrix = [[0.0] * (len(weights) + 1) for _ in weights]
    for x, y in rows:
        p = chance(weights, x)
        terms = [*(p * (1 - p) * value for value in x), y - p]
        matrix = [[sum_ + value * term for sum_, term in zip(line, terms)] for line, value in zip(matrix, x)]
    return matrix


def solve(matrix):
    """Gauss-Jordan. The Hessian is positive definite, so no pivoting is needed."""
    for at in range(len(matrix)):
        pivot = [value / matrix[at][at] for value in matrix[at]]
        matrix = [[value - line[at] * p for value, p in zip(line, pivot)] for line in matrix]
        matrix[at] = pivot
    return [line[-1] for line in matrix]


def fit(features, derivatives_at):
    """The weights, and the number of rounds that they took."""
    weights = [0.0] * features
    for rounds in range(1, 51):
        step = solve(derivatives_at(weights))
        weights = [w + change for w, change in zip(weights, step)]
        if max(map(abs, step)) < 1e-8:
            return weights, rounds
    raise ArithmeticError("the fit did not converge")
