"""Double selection: the terms that predict a treatment are kept in the response's selection."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cmcformula.criteria import AIC, CMC, Criterion, MLSet
from cmcformula.errors import CmcError
from cmcformula.likelihoods.cases import get_frequency_weights
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.numerics.linalg import Floats
from cmcformula.selection.options import SearchOptions
from cmcformula.selection.selector import Selector

# Rows are repeated by their case counts up to about this total, and are weighted beyond it.
_MAX_EXPANDED_ROWS = 500_000
# The criteria that may replace a stricter primary criterion in the treatment's selection.
GUARD_CRITERIA = (CMC(), AIC())


@dataclass(frozen=True)
class TreatmentProblem:
    """The selection of the terms that predict the treatment `label`, without prior weights.

    `selector` has the rows of the response's selection, and the primary criterion first.
    `response_units` maps its units to that selection's. `counts_cases` is whether its likelihood
    reads weights as frequencies.
    """

    label: str
    selector: Selector
    response_units: Mapping[int, int]
    counts_cases: bool

    def bind_weights(self, response: Likelihood) -> Selector:
        """Return a new selector whose rows have the weights of `response`, with their meaning."""
        obs = response.obs
        rows = np.flatnonzero(obs.weights)
        weights = obs.weights[rows]
        has_trials = response.make_prediction_model().has_trial_weights and not obs.robust
        if not (has_trials or get_frequency_weights(response) is not None):
            weights = weights if obs.robust else weights / weights.mean()
        elif not self.counts_cases and self.selector.obs.groups is None:
            scale = min(_MAX_EXPANDED_ROWS / weights.sum(), 1)
            copies = np.rint(weights * scale).astype(np.intp).clip(1)
            rows, weights = np.repeat(rows, copies), np.repeat(weights / copies, copies)
        return self.selector.take_rows(rows, weights)


@dataclass(frozen=True)
class TreatmentChoice:
    """The choice of `criterion` in the treatment's selection, as `units` of that selection."""

    criterion: Criterion
    units: tuple[int, ...]
    proven: bool


class DoubleSelector(Selector):
    """`run_search` first selects for `treatment`, then keeps that choice in every model.

    The units never change, but `space`, `rules` and all that depends on them do.
    """

    treatment: TreatmentProblem
    treatment_choice: TreatmentChoice | None = None
    treatment_selector: Selector | None = None
    # The number of trailing clauses of `space` that keep the treatment's predictors.
    _kept_count = 0

    def take_rows(
        self,
        indices: NDArray[Any],
        weights: Floats | None = None,
        criteria: Sequence[Criterion] = (),
    ) -> Self:
        taken = super().take_rows(indices, weights, criteria)
        # `bind_weights` sets the weights later, but only this call marks a survey's replicate.
        replicate_weights = weights if self.obs.survey_strata else None
        selector = self.treatment.selector.take_rows(indices, replicate_weights)
        taken.treatment = replace(self.treatment, selector=selector)
        taken._kept_count = self._kept_count
        return taken

    def run_search(
        self, options: SearchOptions, *, first: Criterion | None = None, only_goals: bool = False
    ) -> None:
        """Start or resume both searches. The treatment's gets at most half of `time_limit`."""
        started, previous = time.perf_counter(), self.treatment_choice
        selector = self.treatment_selector or self.treatment.bind_weights(self.likelihood)
        if not (previous and previous.proven):
            selector.run_search(options.allot_time_fraction(started, 1 / 2), only_goals=True)
            choice = _choose_predictors(selector, self.treatment.label)
            self.treatment_selector, self.treatment_choice = selector, choice
            if not (previous and previous.units == choice.units):
                self._keep_predictors(choice.units)
        super().run_search(options.allot_time_fraction(started), first=first, only_goals=only_goals)
        self.timed_out |= selector.timed_out and not self.is_space_final

    def _keep_predictors(self, units: Sequence[int]) -> None:
        """Keep the treatment's `units` instead of any earlier ones, and discard the search."""
        mapping, clauses = self.treatment.response_units, self.rules.clauses
        kept = tuple((mapping[unit] + 1,) for unit in units if unit in mapping)
        clauses = clauses[: len(clauses) - self._kept_count] + kept
        has_default_cap = self.rules is not self.space.rules
        self.space = replace(self.space, rules=replace(self.space.rules, clauses=clauses))
        self.rules = replace(self.rules, clauses=clauses) if has_default_cap else self.space.rules
        fitter = self.submodel_fitter
        self.sizes = fitter.solver.compute_sizes(self.space, fitter.factor)[0]
        self._kept_count, self._counts, self._tuner = len(kept), None, None
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def list_predictors(self) -> tuple[str, ...]:
        """Return the labels of the terms that were selected for the treatment."""
        kept = self.rules.clauses[len(self.rules.clauses) - self._kept_count :]
        return self.space.get_labels(sorted({literal - 1 for (literal,) in kept}))

    @property
    def is_space_final(self) -> bool:
        return self.treatment_choice is None or self.treatment_choice.proven

    def build_ml_set(self, loss: Floats, bound: Floats, proven: NDArray[np.bool_]) -> MLSet:
        ml_set = super().build_ml_set(loss, bound, proven)
        if self.is_space_final:
            return ml_set
        # Other kept terms may admit better models of every size.
        return replace(ml_set, bound=np.full(len(loss), -np.inf), proven=np.zeros(len(loss), bool))


def _choose_predictors(selector: Selector, label: str) -> TreatmentChoice:
    """Return the primary criterion's choice, unless it is smaller than the default CMC's.

    The terms that such a choice drops predict the treatment jointly, and omitting them biases its
    coefficient. The larger of the choices of CMC and AIC then replaces it.
    """
    criterion, region = selector.criteria[0], GUARD_CRITERIA[0]
    choices = {c: selector.choose_model(c) for c in (criterion, region)}
    size = choices[criterion].size
    if size is None and choices[criterion].proven:
        raise CmcError(
            f"{selector.format_label(criterion)} selects no model for the treatment {label}: "
            f"{choices[criterion].reason}. Put a penalized criterion first, as in criteria='ebic'"
        )
    if (choices[region].size or 0) > (size or 0):
        choices |= {c: selector.choose_model(c) for c in GUARD_CRITERIA}
        criterion = max(GUARD_CRITERIA, key=lambda c: choices[c].size or 0)
        size = choices[criterion].size
    units = () if size is None else tuple(np.flatnonzero(selector.search.units[size]).tolist())
    return TreatmentChoice(criterion, units, all(choice.proven for choice in choices.values()))
