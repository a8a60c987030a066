"""Builds a Design from terms and data, applies it to new rows, and serializes it."""
