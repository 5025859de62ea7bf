# A logistic regression, fitted by K workers over TCP. Run it with: inv bench
cwd: examples/fit
coordinator_command: >-
  {python} coordinator.py --host {host} --port {port} --workers {K} --seed {seed} --rows {rows}
worker_command: "{python} worker.py --connect {connect}"
timeout: 2m
params: {rows: 5000, repeats: 3}
designs:
  - {label: fit, K: 1}
  - {label: fit, K: 2}
  - {label: fit, K: 3}
