"""Fits the model with K workers over TCP, and prints the result as a line of JSON."""

# ruff: noqa: B905  (a node may have Python 3.9, whose zip has no `strict`)

import argparse
import json
import socket
import sys
import time

import model


def send(worker, message):
    worker.write(json.dumps(message) + "\n")
    worker.flush()


def receive(worker):
    if not (message := worker.readline()):
        raise EOFError("a worker has gone")
    return json.loads(message)


def fit_with(workers, seed, features, blocks):
    for number, worker in enumerate(workers):
        send(worker, {"seed": seed, "features": features, "blocks": blocks[number :: len(workers)]})

    def derivatives_at(weights):
        for worker in workers:
            send(worker, weights)
        shares = [receive(worker) for worker in workers]
        return [[sum(values) for values in zip(*lines)] for lines in zip(*shares)]

    return model.fit(features, derivatives_at)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    for name, default in {"port": 50600, "workers": 1, "seed": 0, "rows": 5000, "features": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    blocks = list(range(max(1, args.rows // model.BLOCK)))

    with socket.create_server((args.host, args.port), backlog=args.workers) as server:
        lines = [server.accept()[0] for _ in range(args.workers)]
    started = time.perf_counter()
    weights, rounds = fit_with([line.makefile("rw") for line in lines], args.seed, args.features, blocks)
    timing = {"distributed_s": time.perf_counter() - started}
    for line in lines:
        line.close()

    started = time.perf_counter()
    rows = model.make_rows(args.seed, args.features, blocks)
    alone, _ = model.fit(args.features, lambda weights: model.derivatives(weights, rows))
    timing["single_process_s"] = time.perf_counter() - started
    difference = max(abs(a - b) for a, b in zip(weights, alone))
    if difference > 1e-7:
        sys.exit(f"the workers' answer differs from the single-process answer by {difference}")
    speedup = timing["single_process_s"] / timing["distributed_s"]
    print(
        json.dumps(
            {
                "speedup": speedup,
                "timing": timing,
                "difference": difference,
                "rounds": rounds,
                "weights": weights,
            }
        )
    )


if __name__ == "__main__":
    main()
