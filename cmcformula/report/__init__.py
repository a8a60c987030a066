"""Renders DataFrames and records as text, Markdown, LaTeX, HTML and plots."""
