"""From a command line to a grid of runs, and from there to worker processes."""
