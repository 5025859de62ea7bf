"""Slurm's programs, job arrays and trials, on the machine that submits them."""
