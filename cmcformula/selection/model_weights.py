"""Enumeration of models until the omitted ones hold a negligible fraction of the total weight.

If the enumerated models have weight L and the omitted ones at most W, omitting them changes a
weighted mean of values in [0, 1], such as an importance, by at most W / (L + W). W counts each
omitted model at an upper bound on its weight. Its criterion value is at least

- the upper threshold of the last completely enumerated window;
- the value at the search's lower bound for its size;
- the value of the full model minus a unit that it lacks, since dropping columns never lowers loss.

The last bound keeps the enumeration small: most models lack some term with a strong effect.

`n` or `delta` can exclude models of high weight, for which these bounds are loose, so the next
best models are also enumerated and counted at their exact weights.
"""

import math
import time
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from cmcformula.criteria import PenalizedCriterion
from cmcformula.numerics.linalg import Floats
from cmcformula.search import LeastSquaresObjective, enumerate_models
from cmcformula.selection.options import SearchOptions
from cmcformula.selection.ranking import (
    MAX_MODELS,
    RankedModels,
    find_best_models,
    merge_enumerations,
)
from cmcformula.selection.selector import Selector
from cmcformula.space import ModelCounts, count_models
from cmcformula.space.logic import Assignment

NEGLIGIBLE_FRACTION = 0.01
# Average at least _MIN_MODELS models regardless of weight, if models * rows <= _ROW_BUDGET.
_MIN_MODELS, _ROW_BUDGET = 1024, 10_240_000
# Each window is enumerated from scratch, so the model count should grow geometrically.
_GROWTH_FACTOR = 4
_INITIAL_STEP, _MIN_STEP = 4.0, 0.25
# Limits on the extra enumeration that bounds the omitted weight when `n` or `delta` is given:
# its model count for least squares, its fraction of the time, and the weight that it may ignore.
_MAX_LEAST_SQUARES_MODELS, _BOUND_TIME_FRACTION, _WEIGHT_TOLERANCE = 2**15, 0.2, 1e-6


@dataclass(frozen=True)
class WeightedModels:
    """Ranked models and an upper bound on the log weight of all others; the best has weight 1."""

    ranked: RankedModels
    log_omitted_weight: float

    def compute_omitted_fractions(self) -> Floats:
        """Bound the fraction of total weight outside the first k models, for k = 1, 2, ..."""
        listed = np.cumsum(np.exp(-self.ranked.delta / 2))
        unlisted = special.expit(self.log_omitted_weight - math.log(listed[-1]))
        return unlisted + (1 - unlisted) * (1 - listed / listed[-1])


@dataclass(frozen=True)
class _Stratum:
    """The models with all `included` units and no `excluded` unit. `loss` is a lower bound."""

    included: list[int]
    excluded: list[int]
    counts: ModelCounts
    loss: float

    def count_unlisted(self, ranked: RankedModels, n_sizes: int) -> Floats:
        """Bound, for each size, the log count of this stratum's models that are not in `ranked`."""
        units, counts = ranked.units, self.counts
        is_member = units[:, self.included].all(axis=1) & ~units[:, self.excluded].any(axis=1)
        listed = np.bincount(ranked.size[is_member], minlength=n_sizes) * (not counts.is_by_columns)
        logs = np.full(n_sizes, -np.inf)
        for size, count in enumerate(self.counts.by_size[:n_sizes]):
            if count > int(listed[size]):
                logs[size] = math.log(count - int(listed[size]))
        return logs


def enumerate_by_weight(
    selector: Selector,
    criterion: PenalizedCriterion,
    n: int | None,
    delta: float,
    options: SearchOptions,
) -> WeightedModels:
    """Enumerate the `n` best models within `delta`; if `n` is None, all but a negligible weight."""
    min_count = max(min(_MIN_MODELS, _ROW_BUDGET // selector.obs.n), 1)
    started, initial_count = time.perf_counter(), n or min_count
    ranked = find_best_models(selector, criterion, initial_count, options, delta)
    scorer = selector.resolve_constant(criterion).build_scorer(selector.ml_set)
    threshold = -np.inf if ranked.timed_out else float(ranked.value.max())
    if len(ranked) < initial_count and not ranked.timed_out:
        threshold = ranked.value.min() + delta
        if threshold == np.inf:
            return WeightedModels(ranked, -np.inf)
    requested = ranked
    if n and ranked.is_complete and len(ranked) < selector.counts.total:
        is_least_squares = isinstance(selector.problem.objective, LeastSquaresObjective)
        count = _MAX_LEAST_SQUARES_MODELS if is_least_squares else min_count
        count = min(max(count, _GROWTH_FACTOR * len(ranked)), MAX_MODELS)
        # The total weight of the models outside this window is below _WEIGHT_TOLERANCE.
        window = 2 * (math.log(selector.counts.total) - math.log(_WEIGHT_TOLERANCE))
        time_slice = options.allot_time_fraction(started, _BOUND_TIME_FRACTION)
        extra = find_best_models(selector, criterion, count, time_slice, window)
        ranked = merge_enumerations(selector, scorer, ranked, extra)
        if extra.is_complete:
            upper = extra.value.max() if len(extra) == count else extra.value.min() + window
            threshold = max(threshold, float(upper))

    def bound_omitted_weight() -> WeightedModels:
        bounds = []
        for stratum in strata:
            lower_bound = scorer.to_score(np.maximum(selector.ml_set.bound, stratum.loss))
            if stratum.counts.is_by_columns:
                # A model's size can be less than its number of columns.
                lower_bound = np.minimum.accumulate(lower_bound)
            min_delta = np.maximum(lower_bound, threshold) - ranked.value.min()
            bounds.append(stratum.count_unlisted(ranked, len(lower_bound)) - min_delta / 2)
        return WeightedModels(ranked, float(special.logsumexp(bounds)))

    def is_sufficient() -> bool:
        return bool(bound_omitted_weight().compute_omitted_fractions()[-1] < NEGLIGIBLE_FRACTION)

    strata = [_Stratum([], [], selector.counts, -np.inf)]
    if not is_sufficient():
        strata = _partition_models(selector, ranked.units[0], options, started)
    step = _INITIAL_STEP
    while not (n or is_sufficient() or ranked.timed_out or 2 * len(ranked) > MAX_MODELS):
        cutoffs = scorer.to_loss(threshold + step + 1e-6)
        remaining = options.allot_time_fraction(started)
        solutions = enumerate_models(selector.problem, cutoffs, **asdict(remaining))
        previous_count = len(ranked)
        ranked = merge_enumerations(selector, scorer, ranked, solutions)
        if not solutions.timed_out:
            threshold += step
        log_growth = math.log(min(_GROWTH_FACTOR, max(MAX_MODELS / len(ranked), 1)))
        actual_log_growth = math.log(len(ranked) / previous_count)
        step = max(step * log_growth / max(actual_log_growth, log_growth / 2, 1e-9), _MIN_STEP)
    weighted = bound_omitted_weight()
    if not n:
        # Drop the lowest-weight models while the omitted fraction is < NEGLIGIBLE_FRACTION.
        insufficient_count = np.sum(weighted.compute_omitted_fractions() >= NEGLIGIBLE_FRACTION)
        fits_per_model = len(selector.submodel_fitter.list_imputations())
        requested = ranked[: max(insufficient_count + 1, min_count // fits_per_model)]
    log_weights = np.append(-ranked.delta[len(requested) :] / 2, weighted.log_omitted_weight)
    return WeightedModels(requested, float(special.logsumexp(log_weights)))


def _partition_models(
    selector: Selector, best: NDArray[np.bool_], options: SearchOptions, started: float
) -> list[_Stratum]:
    """Stratify the models by the first unit of `best` that they lack, strongest unit first."""
    likelihood, rules, losses = selector.likelihood, selector.rules, {}
    # If a fit can converge to a local maximum, its loss is not a valid lower bound.
    if likelihood.has_one_maximum and selector.counts.is_exact and not selector.is_saturated:
        for unit in np.flatnonzero(best).tolist():
            if options.compute_remaining_time(started) == 0:
                break
            columns = selector.space.get_columns(np.arange(rules.n_units) != unit)
            fit = selector.submodel_fitter.fit(columns)
            if fit.converged and not fit.unbounded:
                losses[unit] = selector.compute_loss(columns, fit)
    order = sorted(losses, key=lambda unit: -losses[unit])
    strata = []
    for index in range(len(order) + 1):
        if options.compute_remaining_time(started) == 0:
            return [_Stratum([], [], selector.counts, -np.inf)]
        included, excluded = order[:index], order[index : index + 1]
        unit_clauses = [(unit + 1,) for unit in included] + [(-unit - 1,) for unit in excluded]
        restricted = replace(rules, clauses=(*rules.clauses, *unit_clauses))
        if Assignment(restricted.clauses, restricted.limits).is_feasible:
            loss = losses[excluded[0]] if excluded else -np.inf
            counts = count_models(restricted, selector.sizes)
            strata.append(_Stratum(included, excluded, counts, loss))
    return strata
