"""The random-effects structure and its sparse linear system."""
