"""What is computed from the stored predictions."""
