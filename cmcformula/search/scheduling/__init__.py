"""Allocates the time limit among proof targets and primal heuristics."""
