"""The base of Cox and conditional logistic models, which compare rows only within blocks.

There is no intercept, and a column that is constant within every block is aliased.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cmcformula.formula import Design
from cmcformula.likelihoods.estimate import Coefficient, Estimate
from cmcformula.likelihoods.interfaces.fold_scorer import FoldScorer
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rounded_copies import COX_TOLERANCE, project_rounded_copies
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.survival.fitter import GraphEstimate, maximise_likelihood
from cmcformula.likelihoods.survival.kernel.graph import RiskSetGraph
from cmcformula.likelihoods.survival.objective_function import CoxObjectiveFunction
from cmcformula.likelihoods.survival.outcome import RelativeRisk
from cmcformula.likelihoods.survival.prediction import compute_group_means
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.likelihoods.survival.selection_loss import ConditionalLoss
from cmcformula.numerics.linalg import (
    ALIAS_TOLERANCE,
    Floats,
    compute_r_factor,
    find_independent_columns,
)


@dataclass(frozen=True)
class Conditional(Likelihood[EventRows, GraphEstimate]):
    has_one_maximum = True

    @property
    @abstractmethod
    def graph(self) -> RiskSetGraph: ...

    @property
    @abstractmethod
    def blocks(self) -> Codes:
        """Each row's block, or -1 if the likelihood does not depend on the row."""

    def build_event_rows(self, design: Design, y: Floats, groups: Codes | None = None) -> EventRows:
        strata = np.zeros(len(y), np.intp) if design.strata is None else design.strata.codes
        return EventRows(y, design.weights, design.offset, strata, design.intercept, groups=groups)

    @property
    def nobs(self) -> int:
        return int(self.obs.is_event.sum())

    def coefficients(self, columns: Sequence[str], intercept: bool) -> list[Coefficient]:
        return super().coefficients(columns, intercept)[intercept:]

    def shift_columns(self, x: Floats) -> Floats:
        """Shift each column so that its range in each block includes 0, preserving precision."""
        out, blocks = np.empty(x.shape, order="F"), self.blocks
        is_single_block = blocks.max() == 0
        is_used, unused = blocks >= 0, np.flatnonzero(blocks < 0)
        for column, target in zip(x.T, out.T, strict=True):
            if is_single_block:
                values = column[is_used] if len(unused) else column
                np.subtract(column, min(max(0, values.min()), values.max()), out=target)
            else:
                low, high = np.full((2, blocks.max() + 2), [[np.inf], [-np.inf]])
                np.minimum.at(low, blocks, column)
                np.maximum.at(high, blocks, column)
                np.subtract(column, np.clip(0, low, high)[blocks], out=target)
            target[unused] = 0
        return out

    def centre_columns(self, shifted: Floats) -> Floats:
        means = compute_group_means(self.blocks + 1, shifted, self.obs.weights)
        return shifted - means[self.blocks + 1]

    def factor(self, x: Floats, intercept: bool) -> Floats:
        """Store the norms that centring removes in the intercept's row, for the rank tolerance."""
        weights, zeros = self.obs.weights * (self.blocks >= 0), self._build_response_column()
        if intercept and self.blocks.max() == 0:
            return compute_r_factor([zeros + 1, x, zeros], weights)
        within = compute_r_factor([self.centre_columns(self.shift_columns(x)), zeros], weights)
        total_ss = np.append(np.einsum("i,ij,ij->j", weights, x, x), 0)
        within_ss = (within**2).sum(axis=0)
        within[:, within_ss <= ALIAS_TOLERANCE**2 * total_ss] = 0
        first_row = np.sqrt(np.r_[weights.sum() or 1.0, np.maximum(total_ss - within_ss, 0)])
        return np.vstack([first_row, np.pad(within, ((0, 0), (1, 0)))]) if intercept else within

    def project_rounded_copies(self, x: Floats, intercept: bool) -> Floats:
        is_used = (self.obs.weights > 0) & (self.blocks >= 0)
        return project_rounded_copies(x, is_used, self.blocks, COX_TOLERANCE)

    def find_independent_columns(self, x: Floats) -> Mask:
        """Return the mask of the estimable columns of `x`, which has no intercept column."""
        start = int(self.obs.intercept)
        return find_independent_columns(self.factor(x, bool(start))[:, :-1])[start:]

    def fit(self, x: Floats, start: Floats | None = None) -> GraphEstimate:
        has_intercept = self.obs.intercept and x.shape[1] > 0 and (x[:, 0] == 1).all()
        x = x[:, int(has_intercept) :]
        is_estimable = self.find_independent_columns(x)
        x = self.shift_columns(x if is_estimable.all() else x[:, is_estimable])
        return maximise_likelihood(self.graph, x, is_estimable, start)

    def covariance(self, x: Floats, estimate: GraphEstimate) -> Floats:
        return estimate.cov

    def select_estimable(self, x: Floats, estimate: Estimate) -> tuple[Floats, Floats]:
        """Return the estimable columns of `x` and their coefficients."""
        is_estimable = ~np.isnan(estimate.coef)
        x = x[:, x.shape[1] - len(is_estimable) :]
        return x if is_estimable.all() else x[:, is_estimable], estimate.coef[is_estimable]

    def evaluate_objective(self, x: Floats, coef: Floats) -> CoxObjectiveFunction:
        """Return the objective of the shifted columns, with its derivatives computed at `coef`."""
        objective = CoxObjectiveFunction(self.graph, self.shift_columns(x))
        objective.compute_derivatives(coef)
        return objective

    def compute_expected_events(self, eta: Floats) -> Floats:
        """Compute each row's expected event count. `eta` excludes the offset."""
        objective = self.evaluate_objective(eta[:, None], np.ones(1))
        counts = objective.compute_expected_counts(self.graph.root_weight)
        return counts / np.where(self.obs.weights > 0, self.obs.weights, np.nan)

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        return ConditionalLoss(self)

    def make_fold_scorer(self) -> FoldScorer:
        return ConditionalFoldScorer(self)

    def compute_extras(self, x: Floats, estimate: GraphEstimate) -> Mapping[str, Any]:
        extras = self.make_prediction_model().compute_coding_extras(self.obs, x)
        return {**extras, "mean_offset": float(self.obs.offset.mean())}


class ConditionalFoldScorer(FoldScorer):
    @property
    def frequency_weights(self) -> Floats:
        return self.likelihood.obs.weights

    @property
    def stratification_values(self) -> Floats:
        return self.likelihood.obs.y[:, -1]

    @property
    def outcome(self) -> RelativeRisk:
        return RelativeRisk(self.likelihood.obs, self.likelihood)

    def compute_deviance(self, x: Floats, estimate: GraphEstimate) -> float:
        x, coef = self.likelihood.select_estimable(x, estimate)
        graph, eta = self.likelihood.graph, self.likelihood.shift_columns(x) @ coef
        return CoxObjectiveFunction(graph, eta[:, None]).compute_loss(np.ones(1)) + graph.constant
