"""The cumulative link model: P(y <= k) = F(threshold[k] - eta), as in MASS::polr."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from cmcformula.arguments import validate_option
from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.formula.coding.level_order import build_order_error
from cmcformula.kernels.routine import Routine
from cmcformula.likelihoods.categorical.fitter import CategoricalObjectiveFunction
from cmcformula.likelihoods.categorical.likelihood import Categorical, CategoricalProblem
from cmcformula.likelihoods.categorical.loss import CategoricalLoss
from cmcformula.likelihoods.categorical.ordinal import kernel
from cmcformula.likelihoods.categorical.ordinal.links import (
    LINKS,
    LOWER,
    UPPER,
    allocate_margin_state,
    compute_margins,
)
from cmcformula.likelihoods.categorical.ordinal.results import OrdinalFitted
from cmcformula.likelihoods.categorical.prediction import OrdinalPrediction
from cmcformula.likelihoods.categorical.rows import CategoryRows
from cmcformula.likelihoods.estimate import Coefficient
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.point import EvaluationPoint

# The distance from the other thresholds to that of an empty first or last level.
_EMPTY_LEVEL_OFFSET = 50.0


class OrdinalLoss(CategoricalLoss):
    """Every level must have rows. If `intercept` is True, the first threshold is fixed."""

    @property
    def n_extra(self) -> int:
        return len(self.obs.levels) - 1 - self.intercept

    @cached_property
    def thresholds(self) -> Floats:
        """The null model's thresholds, to which the parameters are added."""
        cumulative = self.obs.level_weights.cumsum()[:-1] / self.obs.level_weights.sum()
        quantiles = LINKS[self.link][1](cumulative.clip(1e-300, 1 - 1e-15))
        # A level of negligible weight can have a gap that rounds to zero.
        gaps = np.maximum(np.diff(quantiles), 1e-9).cumsum()
        offset = np.average(self.obs.offset, weights=self.weight)
        return quantiles[:1] + np.r_[0, gaps][: len(cumulative)] + offset

    @cached_property
    def has_margin(self) -> Mask:
        return np.array([self.obs.y < len(self.obs.levels) - 1, self.obs.y > 0])

    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        margins = allocate_margin_state(self.weight)
        shift = compute_margins(self.thresholds, self.obs.codes, self.obs.offset)
        link = Routine(LINKS[self.link][0], margins)
        threshold_index = np.arange(len(self.thresholds)) - self.intercept
        fields = self._allocate_kernel_fields(view, point)
        fields += [shift, margins.negative_gradient, margins, link, threshold_index]
        return Routine(kernel.evaluate_request, kernel.OrdinalKernelState(*fields))

    def build_margin_jacobian(self, x: Floats, rows: slice) -> Floats:
        levels = np.arange(self.n_extra) + self.intercept
        y, x = self.obs.y[rows, None], x[rows]
        upper, lower = np.hstack([y == levels, -x]), np.hstack([-1.0 * (y == levels + 1), x])
        return np.array([upper, lower])

    def compute_hessian_roots(self, state: Any, margins: Floats, rows: slice) -> Floats:
        slopes = np.array([*margins, margins[UPPER] + margins[LOWER]])
        return np.sqrt(state.margins.curvature[:, rows, None]) * slopes


@dataclass(frozen=True)
class Ordinal(Categorical):
    name = "ordinal"
    loss_class, prediction_class = OrdinalLoss, OrdinalPrediction

    def __post_init__(self) -> None:
        link = "logit" if self.link == "logistic" else self.link
        object.__setattr__(self, "link", validate_option("link", link, tuple(LINKS)))

    @property
    def wording(self) -> Wording:
        if self.link == "logit":
            model = "ordinal logistic (proportional odds) regression"
            return Wording(model=model, family=self.name, function="polr", ratio="Odds ratio")
        model = f"ordinal regression with a {self.link} link"
        return Wording(model=model, family=f"{self.name}, link = {self.link}", function="polr")

    def rows(self, design: Design) -> CategoryRows:
        obs = CategoryRows.from_design(design, self.name)
        if not design.has_response_order:
            alternative = "; or use family='multinomial'"
            raise build_order_error(design.response_label, obs.levels, alternative)
        if not design.intercept:
            raise CmcError(
                "an ordinal model's thresholds replace the intercept, so it cannot be "
                "removed; delete '0 +' or '- 1' from the formula"
            )
        return obs

    def coefficients(self, columns: Sequence[str], intercept: bool) -> list[Coefficient]:
        slopes = [Coefficient(name, i) for i, name in enumerate(columns)][1:]
        return slopes + [Coefficient(f"{a}|{b}", None) for a, b in pairwise(self.obs.levels)]

    def build_problem(self, x: Floats) -> CategoricalProblem:
        (keep, columns), obs = self.find_independent_columns(x), self.sorted_rows
        # A resample can have empty levels, whose thresholds coincide or are effectively infinite.
        loss = OrdinalLoss(obs.drop_empty_levels(), self.loss_scale, self.link, False)
        below = np.count_nonzero(np.tri(len(obs.levels))[:-1] * obs.level_weights, axis=1) - 1
        nearest = below.clip(0, loss.n_extra - 1) if loss.n_extra else np.full_like(below, -1)
        shift = _EMPTY_LEVEL_OFFSET * ((below == loss.n_extra) * 1.0 - (below < 0))
        origin = np.r_[np.where(keep[1:], 0, np.nan), np.r_[loss.thresholds, 0][nearest] + shift]
        source = np.r_[loss.n_extra + keep[1:].cumsum() - 1, nearest]
        return CategoricalObjectiveFunction(loss, columns[:, 1:]), origin, source

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> OrdinalFitted:
        return OrdinalFitted(self, design, matrix, estimate)
