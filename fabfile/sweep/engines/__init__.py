"""What runs a sweep's cells: pools over SSH, Slurm or Dask."""
