"""What each table holds, before it is given a format."""
