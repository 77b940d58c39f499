"""Tables from logged runs. Imports no torch."""
