# Two nodes on this machine, so that the examples run without SSH. Put your own machines here.
# While you are away, nodes pass cells to each other: over TLS on the LAN, or else their own ssh.
peers: yes   # or lan, ssh or no
defaults:
  workdir: ~/.fabfleet/examples
nodes:
  local1: {local: true, slots: 2}
  local2: {local: true, slots: 1}
project:
  exclude: [/benchmarks, /docs, /fabfile, /tests]
bench:
  config: examples/fit/bench.yaml
