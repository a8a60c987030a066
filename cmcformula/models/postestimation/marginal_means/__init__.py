"""Estimated marginal means and their pairwise comparisons, as in R's emmeans."""
