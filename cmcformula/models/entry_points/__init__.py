"""The public functions that take a formula and data."""
