"""Each figure, as PDF and PNG."""
