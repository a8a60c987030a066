"""Primal heuristics, which improve the incumbents and prove no bound."""
