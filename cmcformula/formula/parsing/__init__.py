"""Parses formula text into a syntax tree, and expands it into terms."""
