"""Benchmarks of cmcformula against other packages. Run ``python -m benchmarks --help``."""
