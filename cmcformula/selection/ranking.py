"""Enumeration beyond the ML set: a criterion's n best models, and a region's minimal models."""

import time
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.arguments import validate_integer
from cmcformula.criteria import CMC, Criterion, PenalizedCriterion, PenalizedScorer
from cmcformula.errors import CmcError
from cmcformula.numerics.linalg import Floats
from cmcformula.search import enumerate_minimal_models, enumerate_models
from cmcformula.search.enumeration import SolutionPool
from cmcformula.selection.options import SearchOptions
from cmcformula.selection.selector import Selector

_INITIAL_WINDOW = 4.0
# A window wider than this becomes infinite, so that one enumeration covers all models.
_MAX_WINDOW = 1e4
_TIE_TOLERANCE = 1e-9
# Bounds the memory use of an enumeration.
MAX_MODELS = 2_000_000


@dataclass(frozen=True)
class RankedModels:
    """Models, best first. Unless `is_complete`, some may be missing; `timed_out` is one cause."""

    units: NDArray[np.bool_]
    size: NDArray[np.intp]
    loss: Floats
    value: Floats
    is_complete: bool = True
    timed_out: bool = False

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, rows: slice | NDArray[Any]) -> RankedModels:
        fields = self.units[rows], self.size[rows], self.loss[rows], self.value[rows]
        return RankedModels(*fields, self.is_complete, self.timed_out)

    @property
    def delta(self) -> Floats:
        return self.value - self.value.min()

    @property
    def weights(self) -> Floats:
        """exp(-delta / 2), normalised to sum to 1."""
        weights = np.exp(-self.delta / 2)
        return weights / weights.sum()


def validate_ranking_limits(n: Any, delta: Any) -> tuple[int | None, float]:
    """Validate `n` and `delta`. If only `delta` is given, `n` is MAX_MODELS + 1."""
    n = None if n is None else validate_integer("n", n, minimum=1)
    if delta is None:
        return n, np.inf
    if not (isinstance(delta, Real) and not isinstance(delta, bool) and float(delta) >= 0):
        raise CmcError(f"delta must be a non-negative number, such as 2, not {delta!r}")
    return n or MAX_MODELS + 1, float(delta)


def validate_ranking_criterion(
    selector: Selector, criterion: Criterion, needs_weights: bool
) -> PenalizedCriterion:
    """Return `criterion` if it can rank models and, if `needs_weights`, weight them."""
    if not isinstance(criterion, PenalizedCriterion):
        raise CmcError(
            "CMC does not score models, so it cannot rank or weight them; use a penalized "
            "criterion such as 'bic', or confidence_set(alpha) for the models that CMC accepts"
        )
    criterion.validate_loss(selector.selection_loss)
    if needs_weights and not criterion.has_weights:
        raise CmcError(
            f"a difference in {selector.format_label(criterion)} does not define model weights, "
            "so delta and average are unavailable; use 'aic' or 'cp', or top(n) without delta"
        )
    return criterion


def find_best_models(
    selector: Selector,
    criterion: PenalizedCriterion,
    max_count: int,
    options: SearchOptions,
    delta: float = np.inf,
) -> RankedModels:
    """Find the `max_count` best models within `delta` of the optimum, with scores as `value`."""
    started = time.perf_counter()
    if (choice := selector.choose_model(criterion)).size is None:
        label = selector.format_label(criterion)
        raise CmcError(f"{label} cannot rank the models: {choice.reason}")
    scorer = selector.resolve_constant(criterion).build_scorer(selector.ml_set)
    scores = scorer.to_score(loss := selector.ml_set.loss)
    # The ML set alone has max_count models within this window, unless delta is smaller.
    kth_score = np.sort(scores)[max_count - 1] if max_count <= np.isfinite(scores).sum() else np.inf
    max_window = min(kth_score - scores.min(), delta)
    incumbents = RankedModels(selector.search.units, np.arange(len(scores)), loss, scores)
    parts: list[RankedModels | SolutionPool] = [incumbents[np.isfinite(scores)]]
    max_count = min(max_count, MAX_MODELS + 1)
    # If all models are requested, none can be pruned and no running ranking is needed.
    max_models = max_count if selector.counts.total > max_count else None
    window = min(_INITIAL_WINDOW, max_window) if max_models else delta
    while True:
        solutions = enumerate_models(
            selector.problem,
            scorer.to_loss(scores.min() + window + 1e-6),
            max_models=max_models,
            penalty=(scorer.to_score, scorer.to_loss),
            **asdict(options.allot_time_fraction(started)),
        )
        parts.append(solutions)
        if len(solutions.loss) >= max_count or window >= max_window or solutions.timed_out:
            break
        window = min(2 * window if window < _MAX_WINDOW else np.inf, max_window)
        # This enumeration did not time out, so it contains all earlier ones.
        del parts[1:-1]

    ranked = merge_enumerations(selector, scorer, *parts)
    is_within = ranked.delta <= delta + _TIE_TOLERANCE * (1 + abs(ranked.value.min()))
    count = min(int(is_within.sum()), max_count)
    if count > MAX_MODELS:
        raise CmcError(
            f"the result exceeds the limit of {MAX_MODELS:,} models; lower delta or n, or "
            "restrict the models with keep or max_terms"
        )
    is_complete = solutions.is_complete and selector.is_penalty_final(criterion)
    return replace(ranked[:count], is_complete=is_complete)


def merge_enumerations(
    selector: Selector, scorer: PenalizedScorer, *parts: RankedModels | SolutionPool
) -> RankedModels:
    """Rank the distinct models in `parts` by score. The result is complete if all of them are."""
    columns = zip(*((part.units, part.size, part.loss) for part in parts), strict=True)
    units, size, loss = map(np.concatenate, columns)
    # A padding bit keeps the key non-empty when there are no units.
    keys = np.ascontiguousarray(np.packbits(np.pad(units, ((0, 0), (0, 1))), axis=1))
    first = np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_index=True)[1]
    units, size = units[first], size[first].astype(np.intp)
    loss = selector.clean_losses(loss[first], size)
    status = all(part.is_complete for part in parts), parts[-1].timed_out
    models = RankedModels(units, size, loss, scorer.to_score(loss, size), *status)
    order = _sort_models(selector, models)
    return models[order[np.isfinite(models.value[order])]]


def find_minimal_models(selector: Selector, criterion: CMC, options: SearchOptions) -> RankedModels:
    """Find the minimal admissible models in the confidence set of `criterion`; `value` is lr."""
    dimensions = selector.dimensions
    if reason := criterion.get_unavailable_reason(dimensions):
        raise CmcError(f"the confidence set is unavailable, because {reason}; use top(n, 'ebic')")
    max_loss = criterion.compute_max_loss(dimensions)
    solutions = enumerate_minimal_models(selector.problem, max_loss, **asdict(options))
    loss = selector.clean_losses(solutions.loss, solutions.size)
    lr, status = dimensions.scale.compute_lr(loss), (solutions.is_complete, solutions.timed_out)
    models = RankedModels(solutions.units, solutions.size, loss, lr, *status)
    order = _sort_models(selector, models)
    return models[order[np.argsort(models.size[order], kind="stable")]]


def _sort_models(selector: Selector, models: RankedModels) -> NDArray[np.intp]:
    """Argsort by `value`, breaking ties (within tolerance) by size, term count and term order."""
    units, values = models.units, models.value
    order = np.argsort(values, kind="stable")
    ascending = np.minimum(values[order], np.finfo(float).max / 2)
    tie_group = np.empty(len(values), dtype=np.intp)
    gaps = np.diff(ascending, prepend=ascending[:1])
    tie_group[order] = np.cumsum(gaps > _TIE_TOLERANCE * (1 + np.abs(ascending)))
    n_terms = units[:, np.array(selector.rules.is_term, dtype=bool)].sum(axis=1)
    return np.lexsort([*np.packbits(~units, axis=1).T[::-1], n_terms, models.size, tie_group])
