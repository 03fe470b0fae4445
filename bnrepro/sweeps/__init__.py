"""A grid of runs from one file: on this machine's cores, across a CI matrix, or on Slurm."""
