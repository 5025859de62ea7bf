"""How often does mean ± 1.96 standard errors cover the true mean of normal data?

The answer is known: it is P(|T| < 1.96) for Student's T with n - 1 degrees of freedom, which is well below
95% for small samples.
"""

import argparse
import json
import math
import random

Z = 1.96


def covers(sample):
    n = len(sample)
    mean = sum(sample) / n
    variance = sum((x - mean) ** 2 for x in sample) / (n - 1)
    return abs(mean) < Z * math.sqrt(variance / n)


def exact_coverage(n, steps=2000):
    """Integrates Student's density over [-Z, Z]."""
    df = n - 1
    scale = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(df * math.pi)
    points = (Z * (step + 0.5) / steps for step in range(steps))
    return 2 * Z / steps * sum(scale * (1 + t * t / df) ** (-(df + 1) / 2) for t in points)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--n", "--reps", "--seed"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    gauss = random.Random(args.seed).gauss
    coverage = sum(covers([gauss(0, 1) for _ in range(args.n)]) for _ in range(args.reps)) / args.reps
    exact = exact_coverage(args.n)
    error = math.sqrt(exact * (1 - exact) / args.reps)
    print(json.dumps({"coverage": coverage, "exact": exact, "z": (coverage - exact) / error}))


if __name__ == "__main__":
    main()
