"""Computations on one fitted model."""
