# The nodes' Python needs SciPy. Each slot imports it once.
function: examples/ttest/power.py:trial
grid: {n: [20, 100], shift: [0, 0.5], rep: {range: 500}}
