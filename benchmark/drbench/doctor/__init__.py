"""`bench doctor`: what a machine has, and whether drbench trains correctly on it."""
