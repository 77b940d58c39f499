"""The report as LaTeX, Markdown, CSV, HTML and terminal text."""
