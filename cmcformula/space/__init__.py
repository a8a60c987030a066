"""The space of admissible models: units, clauses, model sizes and model counts."""

from cmcformula.space.constraints import Constraints
from cmcformula.space.counting import ModelCounts, count_models, find_min_size
from cmcformula.space.rules import Rules
from cmcformula.space.sizes import ModelSizes
from cmcformula.space.units import ModelSpace, build_space

__all__ = [
    "Constraints",
    "ModelCounts",
    "ModelSizes",
    "ModelSpace",
    "Rules",
    "build_space",
    "count_models",
    "find_min_size",
]
