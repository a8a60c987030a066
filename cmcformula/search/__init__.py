"""Exact search for the best admissible model of each size, independent of the model family."""

from cmcformula.search.enumeration import enumerate_minimal_models, enumerate_models
from cmcformula.search.objective import LeastSquaresObjective, NestedObjective, Objective
from cmcformula.search.problem import SearchProblem
from cmcformula.search.scheduling.scheduler import Goal, Goals, Search

__all__ = [
    "Goal",
    "Goals",
    "LeastSquaresObjective",
    "NestedObjective",
    "Objective",
    "Search",
    "SearchProblem",
    "enumerate_minimal_models",
    "enumerate_models",
]
