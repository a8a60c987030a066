"""Repeated selection: the bootstrap, cross-validation and simulation."""

from cmcformula.resampling.bootstrap import Bootstrap, run_bootstrap
from cmcformula.resampling.cross_validation import CrossValidation, cross_validate
from cmcformula.resampling.simulation import simulate

__all__ = ["Bootstrap", "CrossValidation", "cross_validate", "run_bootstrap", "simulate"]
