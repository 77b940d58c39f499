"""Using a finished run: on new photographs, and on other datasets."""
