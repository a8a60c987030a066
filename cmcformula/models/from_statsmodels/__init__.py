"""Translation of a statsmodels result into a design and a likelihood, for ``cmc(result)``."""
