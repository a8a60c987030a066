"""The multinomial logit, with the first level as its baseline, as in nnet::multinom."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.kernels.routine import Routine
from cmcformula.likelihoods.categorical.fitter import CategoricalObjectiveFunction
from cmcformula.likelihoods.categorical.likelihood import Categorical, CategoricalProblem
from cmcformula.likelihoods.categorical.loss import CategoricalLoss
from cmcformula.likelihoods.categorical.multinomial import kernel
from cmcformula.likelihoods.categorical.multinomial.results import MultinomialFitted
from cmcformula.likelihoods.categorical.prediction import MultinomialPrediction
from cmcformula.likelihoods.categorical.rows import CategoryRows
from cmcformula.likelihoods.estimate import Coefficient
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.point import EvaluationPoint


class MultinomialLoss(CategoricalLoss):
    """A row's margins are the log odds of its observed level against each other level."""

    @property
    def stride(self) -> int:
        return len(self.obs.levels) - 1

    @cached_property
    def intercepts(self) -> Floats:
        """The null model's intercepts for the non-baseline levels; parameters are added to them."""
        totals = self.obs.level_weights
        logs = np.log(np.where(totals > 0, totals, 1e-6 * totals.max()))
        offset = np.average(self.obs.offset, weights=self.weight)
        return (logs[1:] - logs[0] - offset) * self.intercept

    @cached_property
    def has_margin(self) -> Mask:
        return np.arange(len(self.obs.levels))[:, None] != self.obs.y

    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        levels, n = self.has_margin.shape
        shift = -np.vstack([np.zeros(n), self.intercepts[:, None] + self.obs.offset])
        slope, *matrices = np.zeros((6, levels, n))
        fields = self._allocate_kernel_fields(view, point)
        fields += [shift, slope, self.weight, *matrices]
        return Routine(kernel.evaluate_request, kernel.MultinomialKernelState(*fields))

    def build_margin_jacobian(self, x: Floats, rows: slice) -> Floats:
        indicators = np.eye(len(self.obs.levels))[:, 1:]
        contrasts = indicators[self.obs.codes[rows]] - indicators[:, None]
        return (x[rows, :, None] * contrasts[:, :, None]).reshape(*contrasts.shape[:2], -1)

    def compute_hessian_roots(self, state: Any, margins: Floats, rows: slice) -> Floats:
        mean = (state.mean[:, rows, None] * margins).sum(axis=0)
        return np.sqrt(state.curvature[:, rows, None]) * (margins - mean)


@dataclass(frozen=True)
class Multinomial(Categorical):
    name = "multinomial"
    loss_class, prediction_class = MultinomialLoss, MultinomialPrediction
    wording = Wording(
        model="multinomial logistic regression",
        family=name,
        function="multinom",
        ratio="Odds ratio",
        sentences=("Each term entered or left the model for all the categories at once.",),
    )

    def __post_init__(self) -> None:
        if self.link != "logit":
            raise CmcError(
                f"the multinomial family has only the logit link, not {self.link!r}; omit link"
            )

    def rows(self, design: Design) -> CategoryRows:
        obs = CategoryRows.from_design(design, self.name)
        if len(obs.levels) > 2 and obs.offset.any():
            raise CmcError(
                f"one offset is ambiguous for the {len(obs.levels) - 1} log odds of "
                f"{design.response_label}; make it a term, whose coefficients are estimated"
            )
        return obs

    def coefficients(self, columns: Sequence[str], intercept: bool) -> list[Coefficient]:
        levels = self.obs.levels[1:]
        return [Coefficient(name, i, level) for level in levels for i, name in enumerate(columns)]

    def build_problem(self, x: Floats) -> CategoricalProblem:
        is_estimable, columns = self.find_independent_columns(x)
        intercept = bool(x.size and (x[:, 0] == 1).all())
        loss = MultinomialLoss(self.sorted_rows, self.loss_scale, self.link, intercept)
        origin = np.tile(np.where(is_estimable, 0, np.nan), (loss.stride, 1))
        origin[:, :1] += loss.intercepts[:, None]
        source = loss.stride * (is_estimable.cumsum() - 1) + np.arange(loss.stride)[:, None]
        return CategoricalObjectiveFunction(loss, columns), origin.ravel(), source.ravel()

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> MultinomialFitted:
        return MultinomialFitted(self, design, matrix, estimate)
