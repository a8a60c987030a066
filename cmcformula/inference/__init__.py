"""Covariances and tests on arrays, independent of the class of model."""
