"""Generalized linear models: families, fitting, search kernels and results."""
