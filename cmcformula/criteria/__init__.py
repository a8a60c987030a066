"""Selection criteria, each of which chooses one model from the maximum likelihood set."""

from cmcformula.criteria.cmc import CMC
from cmcformula.criteria.criterion import Choice, Criterion, MLSet, ProblemDimensions
from cmcformula.criteria.least_squares import AdjR2, Cp
from cmcformula.criteria.names import make_unique_label, resolve_criteria, resolve_criterion
from cmcformula.criteria.penalties import (
    AIC,
    BIC,
    EBIC,
    HQ,
    RIC,
    AICc,
    Bridge,
    Minimax,
    PenalizedCriterion,
    PenalizedScorer,
    Penalty,
    ScaledPenalty,
    Structural,
)

__all__ = [
    "AIC",
    "BIC",
    "CMC",
    "EBIC",
    "HQ",
    "RIC",
    "AICc",
    "AdjR2",
    "Bridge",
    "Choice",
    "Cp",
    "Criterion",
    "MLSet",
    "Minimax",
    "PenalizedCriterion",
    "PenalizedScorer",
    "Penalty",
    "ProblemDimensions",
    "ScaledPenalty",
    "Structural",
    "make_unique_label",
    "resolve_criteria",
    "resolve_criterion",
]
