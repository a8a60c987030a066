"""Recoding of the design and presolve of the constraints, before the search."""
