"""Starts checked runs on this machine's devices or on Slurm."""
