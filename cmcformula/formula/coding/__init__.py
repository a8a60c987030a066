"""Typed vectors, factor levels and contrasts, and their encoding as matrix columns."""
