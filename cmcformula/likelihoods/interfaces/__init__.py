"""The interfaces that a class of model implements, one module for each concern."""
