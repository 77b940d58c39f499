"""Tables, statistics, figures and one page, from logged runs. Imports no torch."""
