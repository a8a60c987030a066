"""Criterion-driven search, and each criterion's choice from the ML set."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cmcformula.criteria import (
    AIC,
    BIC,
    CMC,
    Bridge,
    Choice,
    Criterion,
    MLSet,
    PenalizedCriterion,
    ScaledPenalty,
    make_unique_label,
)
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search import Goal, Goals
from cmcformula.selection.ml_search import MLSearch
from cmcformula.selection.options import SearchOptions
from cmcformula.selection.penalty_tuning import PenaltyTuner

# With c="theory", c is this factor times U / L, the ratio of the variance bounds.
_RISK_BOUND_FACTOR = 16


class Selector(MLSearch):
    """Runs the search for `criteria` and evaluates their choices. It emits no warnings."""

    _tuner: PenaltyTuner | None = None
    _fold_options = SearchOptions(None)

    @property
    def is_finished(self) -> bool:
        """Whether every size is proven optimal, including in the folds of c="cv"."""
        return bool(self.ml_set.proven.all()) and (self._tuner is None or self._tuner.is_proven())

    @property
    def is_space_final(self) -> bool:
        """False if further search may change which models are admissible."""
        return True

    def run_search(
        self, options: SearchOptions, *, first: Criterion | None = None, only_goals: bool = False
    ) -> None:
        """Start or resume the search, proving the criteria's choices before the other sizes.

        The criterion `first` has the highest priority.
        """
        started, time_limit = time.perf_counter(), options.time_limit
        self._fold_options = replace(options, time_limit=time_limit and time_limit / 2)
        kinds = [type(c) for c in self.criteria if isinstance(c, ScaledPenalty) and c.c == "cv"]
        if kinds := [*kinds, *(self._tuner.scores if self._tuner else ())]:
            self._search_folds(kinds)
        goals = self._build_goals(first)
        self.advance_search(
            options.allot_time_fraction(started), goals=goals, only_goals=only_goals
        )
        # The fold searches get only half of time_limit, so they can time out separately.
        self.timed_out |= time_limit is not None and self._tuner is not None

    def _search_folds(self, kinds: Sequence[type[ScaledPenalty]]) -> PenaltyTuner:
        self._tuner = self._tuner or PenaltyTuner(self)
        self._tuner.search_folds(kinds, self._fold_options)
        return self._tuner

    def _build_goals(self, first: Criterion | None) -> Goals:
        """Build the goal that proves each criterion's choice, ordered by priority."""
        criteria = dict.fromkeys([first, *self.criteria])
        available = [c for c in criteria if c and not c.get_unavailable_reason(self.dimensions)]
        # Data-dependent constants and Wald distances can depend on every size.
        loss_based = [c for c in available if self._is_loss_based(c)]
        loss_based.sort(key=lambda criterion: criterion not in (available[0], AIC(), BIC()))
        goals: dict[Hashable, Goal] = {}
        for criterion in loss_based:
            score = None
            if isinstance(criterion, PenalizedCriterion):
                score = partial(self._compute_score, criterion)
            goals[criterion] = Goal(partial(self._compute_cutoffs, criterion), score)
        if len(loss_based) < len(available):
            goals["the other criteria"] = Goal(partial(np.full_like, fill_value=np.inf))
        return goals

    def _compute_score(self, criterion: PenalizedCriterion, loss: Floats, size: Ints) -> Floats:
        scorer = criterion.build_scorer(self._build_unproven_set(self.search.loss))
        return scorer.to_score(np.fmax(loss, self.dimensions.scale.full_loss), size)

    def _is_loss_based(self, criterion: Criterion) -> bool:
        if isinstance(criterion, CMC):
            return criterion.is_loss_based(self.dimensions)
        return not (isinstance(criterion, ScaledPenalty) and isinstance(criterion.c, str))

    def _compute_cutoffs(self, criterion: Criterion, loss: Floats) -> Floats:
        return criterion.compute_cutoff_bounds(self._build_unproven_set(loss))

    def _build_unproven_set(self, loss: Floats) -> MLSet:
        return self.build_ml_set(loss, loss, np.zeros(len(loss), dtype=bool))

    def format_label(self, criterion: Criterion) -> str:
        return make_unique_label(criterion, self.criteria, self.likelihood.wording.criterion_prefix)

    def choose_model(self, criterion: Criterion) -> Choice:
        """Return the choice of `criterion`, which need not be in `criteria`."""
        criterion.validate_loss(self.selection_loss)
        choice = self.resolve_constant(criterion).choose_model(self.ml_set)
        if choice.size is not None and not self._is_constant_final(criterion):
            return replace(choice, proven=False)
        return choice

    def resolve_constant(self, criterion: Any) -> Any:
        """Return `criterion` with c="theory" or c="cv" replaced by its numeric value."""
        if not (isinstance(criterion, ScaledPenalty) and isinstance(criterion.c, str)):
            return criterion
        kind = type(criterion)
        if criterion.get_unavailable_reason(self.dimensions):
            return kind()
        if criterion.c == "cv":
            if not ((tuner := self._tuner) and kind in tuner.scores):
                tuner = self._search_folds([kind])
            return replace(criterion, c=tuner.choose_constant(kind))
        # A fitted variance of 0 would make the constant infinite.
        size = kind().select_incumbent(self.ml_set).size
        if self._is_full_model_regular() or size is None:
            estimate = self.submodel_fitter.get_full_estimate()
        else:
            estimate = self.fit_units(self.search.units[size])
        variance_ratio = self.selection_loss.compute_variance_ratio(estimate)
        return replace(criterion, c=_RISK_BOUND_FACTOR * variance_ratio)

    def _is_full_model_regular(self) -> bool:
        """Return whether the full model is neither saturated nor separated."""
        fitter = self.submodel_fitter
        return self.sizes.rank < self.obs.n and not fitter.get_full_estimate().unbounded

    def is_penalty_final(self, criterion: Criterion) -> bool:
        """Return whether further search cannot change the penalty of `criterion` at any size."""
        if isinstance(criterion, Bridge):
            return AIC().choose_model(self.ml_set).proven
        return self._is_constant_final(criterion)

    def _is_constant_final(self, criterion: Criterion) -> bool:
        constant = getattr(criterion, "c", None)
        if constant == "cv":
            return self._tuner is None or self._tuner.is_proven(type(criterion))
        has_constant_variance = self.selection_loss.traits.has_constant_variance
        if constant != "theory" or has_constant_variance or self._is_full_model_regular():
            return True
        return type(criterion)().choose_model(self.ml_set).proven
