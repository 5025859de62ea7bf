# Two nodes on this machine, so that the examples run without SSH. Put your own machines here.
defaults:
  workdir: ~/.fabfleet/examples
nodes:
  local1: {local: true, slots: 2}
  local2: {local: true, slots: 1}
project:
  exclude: [/benchmarks, /docs, /fabfile, /tests]
bench:
  config: examples/fit/bench.yaml
