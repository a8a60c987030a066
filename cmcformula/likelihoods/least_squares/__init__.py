"""Least squares: a GLM whose submodels are all fitted from one R factor."""
