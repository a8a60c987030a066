"""Fits linear mixed models by ML or REML, and GLMMs by Laplace approximation."""
