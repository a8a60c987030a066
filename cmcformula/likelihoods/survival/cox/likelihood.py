"""Cox's proportional hazards model, on arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cmcformula.arguments import validate_flag, validate_option
from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.likelihoods.rows import Codes
from cmcformula.likelihoods.survival.cox import curves
from cmcformula.likelihoods.survival.cox.prediction import TIE_METHODS, CoxPrediction
from cmcformula.likelihoods.survival.cox.results import CoxFitted
from cmcformula.likelihoods.survival.cox.time_ties import restore_ties
from cmcformula.likelihoods.survival.fitter import GraphEstimate
from cmcformula.likelihoods.survival.kernel.graph import RiskSetGraph
from cmcformula.likelihoods.survival.likelihood import Conditional
from cmcformula.likelihoods.survival.objective_function import CoxObjectiveFunction
from cmcformula.likelihoods.survival.prediction import compute_group_means
from cmcformula.likelihoods.survival.risk_sets import EventRows, build_cox_graph
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording


@dataclass(frozen=True)
class Cox(Conditional):
    """The partial likelihood. With `sandwich`, a fit with non-integer weights has robust errors,
    as in R. A selection's fits never do, so that they agree with its likelihood ratios."""

    name = "Cox"
    takes = frozenset({"survival", "strata"})

    ties: str = "efron"
    sandwich: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.ties == "exact":
            raise CmcError(
                "ties must be 'efron' or 'breslow'; for the exact likelihood of matched sets, "
                "use clogit"
            )
        object.__setattr__(self, "ties", validate_option("ties", self.ties, TIE_METHODS))
        validate_flag("sandwich", self.sandwich)

    @property
    def wording(self) -> Wording:
        return Wording(
            model="a Cox proportional hazards model",
            family="cox" if self.ties == "efron" else f'cox, ties = "{self.ties}"',
            implied_family="cox",
            function="coxph",
            unit="event",
            best="the highest partial likelihood",
            ratio="Hazard ratio",
            sentences=(f"Tied event times were handled by {self.ties.title()}'s method.",),
        )

    def rows(self, design: Design) -> EventRows:
        label = design.response_label
        if design.response_kind != "survival":
            raise CmcError(
                f"a Cox model needs a response such as Surv(time, status), which {label} is not"
            )
        rows = self.build_event_rows(design, restore_ties(design.response))
        if not rows.is_event.any():
            raise CmcError(
                f"{label} has no events in the rows in use, so there is nothing to fit; a status "
                "of 0/1, 1/2 or False/True means censored/event"
            )
        return rows

    @cached_property
    def graph(self) -> RiskSetGraph:
        return build_cox_graph(self.obs, self.ties == "efron")

    @property
    def root_sets(self) -> Codes:
        """The risk set of each root."""
        sets = self.obs.risk_sets
        return sets.event_sets if self.ties == "efron" else np.arange(len(sets.time))

    @cached_property
    def blocks(self) -> Codes:
        """The connected components of rows that share risk sets."""
        sets = self.obs.risk_sets
        at_risk = (self.obs.weights > 0) & (sets.first_set <= sets.last_set)
        overlaps = np.bincount(sets.first_set[at_risk] + 1, minlength=len(sets.time) + 2)
        overlaps -= np.bincount(sets.last_set[at_risk] + 1, minlength=len(overlaps))
        return np.where(at_risk, np.cumsum(np.cumsum(overlaps) == 0)[sets.first_set] - 1, -1)

    @property
    def uses_sandwich(self) -> bool:
        return self.sandwich and bool((self.obs.weights % 1).any())

    def compute_schoenfeld_residuals(self, x: Floats, objective: CoxObjectiveFunction) -> Floats:
        """Return each event's row of `x` minus its risk set's mean, in `event_rows` order."""
        sets, graph = self.obs.risk_sets, self.graph
        means = compute_group_means(self.root_sets, objective.means[graph.roots], graph.root_weight)
        return self.shift_columns(x)[sets.event_rows] - means[sets.event_sets]

    def compute_scores(
        self, x: Floats, estimate: GraphEstimate, time_weights: Floats | None = None
    ) -> Floats:
        """Compute the row scores of `x`, times any `time_weights`, which has one per risk set."""
        sets = self.obs.risk_sets
        time_weights = np.ones(len(sets.time)) if time_weights is None else time_weights
        x, coef = self.select_estimable(x, estimate)
        objective, graph = self.evaluate_objective(x, coef), self.graph
        root_weights = graph.root_weight * time_weights[self.root_sets]
        expected_counts = objective.compute_expected_counts(root_weights)
        scores = -self.shift_columns(x) * expected_counts[:, None]
        for column, means in zip(scores.T, objective.means.T, strict=True):
            column += objective.compute_expected_counts(root_weights * means[graph.roots])
        weights = self.obs.weights[sets.event_rows] * time_weights[sets.event_sets]
        scores[sets.event_rows] += weights[:, None] * self.compute_schoenfeld_residuals(
            x, objective
        )
        return scores

    def compute_log_hazards(self, eta: Floats) -> Floats:
        """Compute each root's log increment of the baseline hazard. `eta` excludes the offset."""
        objective = CoxObjectiveFunction(self.graph, eta[:, None])
        objective.compute_loss(np.ones(1))
        return np.log(self.graph.root_weight) - objective.workspace.log_mass[self.graph.roots]

    def compute_extras(self, x: Floats, estimate: GraphEstimate) -> Mapping[str, Any]:
        """Return the base extras and each stratum's cumulative hazard at its mean row, offset 0."""
        extras, sets = super().compute_extras(x, estimate), self.obs.risk_sets
        x, coef = self.select_estimable(x - extras["strata_means"][self.obs.strata], estimate)
        increments = self.compute_log_hazards(x @ coef)
        log_hazards = curves.accumulate_log_sums(increments, sets.stratum[self.root_sets])
        last = np.flatnonzero(np.diff(self.root_sets, append=-1))
        baseline = {"stratum": sets.stratum, "time": sets.time, "log_hazard": log_hazards[last]}
        return {**extras, "baseline": baseline}

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> CoxFitted:
        return CoxFitted(self, design, matrix, estimate)

    def make_prediction_model(self) -> CoxPrediction:
        return CoxPrediction(self.name, self.ties)
