"""Numerical kernels with one source, interpreted until their compiled code is available."""
