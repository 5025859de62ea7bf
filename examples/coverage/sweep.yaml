# Coverage of a normal confidence interval. `z` is the estimate's distance from the exact answer,
# in standard errors.
command: "{python} examples/coverage/simulate.py --n {n} --reps {reps} --seed {seed}"
name: "n={n}"
cost: (n + 3) * reps
params: {reps: 20000}
grid:
  n: [2, 3, 4, 5, 7, 10, 15, 20, 30, 40, 60, 80]
