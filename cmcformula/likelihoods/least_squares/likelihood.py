"""The `Likelihood` of least-squares models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cmcformula.formula import Design
from cmcformula.likelihoods.glm.absorption.solver import choose_solver
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.solver import Solver
from cmcformula.likelihoods.least_squares.prediction import LmPrediction
from cmcformula.likelihoods.least_squares.results import LeastSquaresFitted, LmFitted
from cmcformula.likelihoods.least_squares.selection_loss import LeastSquaresLoss
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording


@dataclass(frozen=True)
class LeastSquares(GLM):
    """A constant variance under the identity link."""

    has_one_maximum = aliases_rounded_copies = True
    fitted_class = LeastSquaresFitted

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        is_built_in = type(self) is LeastSquares
        solver = choose_solver(self, design, keep) if design and is_built_in else Solver(self)
        return LeastSquaresLoss(solver.likelihood, solver)


@dataclass(frozen=True, eq=False)
class LinearModel(LeastSquares):
    """The likelihood of `lm`. It equals `LeastSquares`, so that ``anova`` compares the two."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LeastSquares) and self.family == other.family

    __hash__ = LeastSquares.__hash__
    family_argument = Likelihood.family_argument
    fitted_class = LmFitted

    @cached_property
    def wording(self) -> Wording:
        return Wording(model="a linear model", family=str(self.family), function="lm")

    def compute_extras(self, x: Floats, estimate: GlmEstimate) -> Mapping[str, Any]:
        return {"variance": estimate.dispersion, "df": self.obs.n - estimate.rank}

    def make_prediction_model(self) -> LmPrediction:
        return LmPrediction(self.name, self.family)
