"""The tasks by what they are for, each with the example that its help shows."""

GROUPS = {
    "Setting up": {
        "init": "--from hostfile",
        "status": "--nodes @fast --top",
        "sync": "--nodes 'gpu[01-04]'",
        "login": "--nodes cluster --keep 8h",
    },
    "Starting work": {
        "scatter": "--configs sweep.yaml --run first --detach",
        "resume": "--run first --where 'n >= 100'",
        "launch": "--nodes @gpu --max-restarts 3 --cmd '{python} train.py'",
        "launch-workers": "--count 7 --cmd '{python} worker.py --id {id}'",
        "bench": "--config bench.yaml",
    },
    "Watching and stopping": {
        "watch": "--run first",
        "runs": "--json",
        "cells": "--running --where 'loss < 0.3'",
        "logs": "--failed",
        "dashboard": "--port 8000",
        "stop": "--where 'lr > 0.01'",
    },
    "Results": {
        "collect": "--run first --cell lr=0.01",
        "results": "--by n,method --field error --plot error.pdf",
        "report": "--run first --out first.html",
        "rerun": "--run first --sample 5",
        "clean": "--all --dry-run",
    },
    "Working on the nodes": {
        "exec": "--cmd 'df -h .'",
        "shell": "--nodes studio1",
        "put": "--src data --dest '~/data'",
        "get": "--src logs --dest results/fetched",
        "forward": "--nodes studio1 --port 6006",
        "drain": "--nodes studio1",
    },
    "Finding faults": {
        "doctor": "--nodes @gpu",
        "bisect": "--cmd ./allreduce-test --trial-timeout-sec 120",
    },
    "Rented nodes": {
        "bootstrap": "--job JOB --identity ~/.ssh/rental --api https://api.example.com",
        "teardown": "--job JOB --identity ~/.ssh/rental --api https://api.example.com",
    },
}

EXAMPLES = {name: f"fabfleet {name} {flags}" for group in GROUPS.values() for name, flags in group.items()}
