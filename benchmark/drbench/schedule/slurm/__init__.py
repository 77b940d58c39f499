"""`--executor slurm`: the grid as a job array."""
