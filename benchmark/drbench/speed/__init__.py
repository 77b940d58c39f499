"""`bench speed`: our training beside a plain loop."""
