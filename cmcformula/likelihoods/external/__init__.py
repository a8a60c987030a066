"""Estimators that statsmodels fits, such as GEE, selected by their own Wald statistics."""
