"""`benchmarks/run chaos`: round after round, until enough faults have been injected."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

from tabulate import tabulate

from .rounds import FAULTS_A_ROUND, Round


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="benchmarks/run chaos", description="Exits with 1 if a check fails."
    )
    parser.add_argument("--faults", type=int, default=1000, help="How many to inject. Default: 1000.")
    parser.add_argument("--seed", type=int, default=1, help="That of the first round. Default: 1.")
    given = parser.parse_args(words)
    if given.faults < 1:
        parser.error("--faults must be at least 1")
    injected: Counter[str] = Counter()
    seed, rounds, failures = given.seed, 0, 0
    while (left := given.faults - injected.total()) > 0:
        faults = min(left, FAULTS_A_ROUND)
        round, evidence = Round(seed, faults), Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-"))
        try:
            round.run(evidence)
        except AssertionError as error:
            failures += 1
            print(f"Seed {seed} FAILED: {round.summary}\n{error}")
            print(f"The faults, the output and the disks are in {evidence}. To repeat it:")
            print(f"  benchmarks/run chaos --faults {faults} --seed {seed}", flush=True)
        else:
            evidence.rmdir()
            print(f"Seed {seed} passed in {round.seconds:.0f} s: {round.summary}", flush=True)
        injected += round.injected
        rounds += 1
        seed = Random(seed).randrange(10**9)
    print("\n" + tabulate(sorted(injected.items()), ["fault", "times"], "github"))
    print(f"\n{injected.total()} faults in {rounds} rounds, of which {failures} failed.")
    return int(failures > 0)
