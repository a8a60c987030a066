"""Cumulative link models for ordered categories, as MASS::polr."""
