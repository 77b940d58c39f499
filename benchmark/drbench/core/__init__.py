"""What every other package shares: settings, the spec of a run, its fits, and the names that a study can use."""
