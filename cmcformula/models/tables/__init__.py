"""The publication table of a fitted or selected model."""
