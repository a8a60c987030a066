"""Fits and dual bounds for a concave log-likelihood, computed from its derivatives."""
