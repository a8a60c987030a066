"""The competitors of a criterion's choice, and the estimates at which it is unchanged."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations

import numpy as np

from cmcformula.criteria import CMC, Criterion, PenalizedCriterion
from cmcformula.inference.projections import ProjectionUpdates
from cmcformula.inference.selective import (
    compute_radius,
    find_allowed_intervals,
    find_excluded_intervals,
)
from cmcformula.likelihoods.quadratic import LossQuadratic
from cmcformula.numerics.linalg import Bools, Floats, Ints
from cmcformula.search.objective import SmoothObjective
from cmcformula.search.tree.state import IN, OUT, STATUS
from cmcformula.selection.selector import Selector
from cmcformula.space.counting import iter_admissible_models
from cmcformula.space.neighbours import Move, Neighbourhood, compute_model_sizes, mask_within_limits

# With at most this many admissible models, all of them are rivals.
MAX_ENUMERATED_MODELS = 256
# The maximum number of single moves that are combined in pairs.
_MAX_PAIRED_MOVES = 240
# The best models of sizes this near to the choice's are rivals too.
_SIZE_WINDOW = 4
# A margin below this, on the scale of -2 loglik, is a tie.
_TIE_TOLERANCE = 1e-7
# The assumed error of an approximate loss, relative to the changes that it sums.
_APPROXIMATION_ERROR = 0.3
# A refit costs about rows * (coefficients + 10)^2 work units; a fit in Python costs more.
_REFIT_WORK, _PYTHON_FIT_COST, _MAX_REFITS = 1e9, 40, 200
_BATCH_ELEMENTS = 1 << 22


class Rivals:
    """The admissible models near the choice of `size` by `criterion`, with their margins.

    A rival's margin is the decrease in its loss at which it would change the choice. One that ties
    with the choice, or that an unproven search missed, had no effect on it and is ignored.
    """

    def __init__(
        self, selector: Selector, criterion: Criterion, size: int, quadratic: LossQuadratic
    ) -> None:
        self._selector, self._size, self._quadratic = selector, size, quadratic
        self._units, self._loss = selector.search.units[size], selector.ml_set.loss[size]
        self._loss_unit = selector.dimensions.scale.dispersion
        column_units = np.full(selector.x.shape[1] + 1, len(self._units))
        for unit, columns in enumerate(selector.space.columns):
            column_units[list(columns)] = unit
        self._coefficient_units = column_units[quadratic.columns]
        criterion = selector.resolve_constant(criterion)
        thresholds = _compute_thresholds(selector, criterion, size)
        models = self._list_models()
        sizes = compute_model_sizes(selector.sizes, models)
        threshold = np.append(thresholds, -np.inf).take(sizes, mode="clip")
        is_rival = mask_within_limits(selector.rules, models, sizes) & np.isfinite(threshold)
        is_rival &= self._can_change(models)
        models, sizes, threshold = models[is_rival], sizes[is_rival], threshold[is_rival]
        self._updates = self._project_models(models)
        residuals = self._updates.coordinates[:, 0]
        self._margin = self._loss + self._updates.compute_changes(residuals, residuals) - threshold
        # CMC compares smaller models, and the choice itself, with a fixed cutoff.
        self._has_fixed_threshold = (sizes < size) & isinstance(criterion, CMC)
        self._chosen_margin = np.inf
        if isinstance(criterion, CMC) and not quadratic.is_projection:
            self._chosen_margin = criterion.compute_max_loss(selector.dimensions) - self._loss
        is_exact = selector.selection_loss.traits.is_wald
        if not is_exact and len(indices := self._choose_refits(models)):
            compute_loss = _make_loss_function(selector, self._units)
            self._margin[indices] = [*map(compute_loss, models[indices])] - threshold[indices]
        self._margin[~(self._margin > _TIE_TOLERANCE * self._loss_unit)] = np.inf

    def _to_coefficient_mask(self, models: Bools) -> Bools:
        is_forced = np.ones((*models.shape[:-1], 1), dtype=bool)
        return np.concat([models, is_forced], axis=-1)[..., self._coefficient_units]

    def _can_change(self, models: Bools) -> Bools:
        """Return the mask of the `models` whose margin can depend on an estimate."""
        masks, chosen = map(self._to_coefficient_mask, (models, self._units))
        drops, adds = (chosen & ~masks).any(axis=1), (masks & ~chosen).any(axis=1)
        # Dropping an infinite coefficient always requires a refit, so it is not combined.
        is_finite = masks[:, self._quadratic.is_infinite].all(axis=1)
        return (drops | (adds & (not self._quadratic.is_projection))) & (is_finite | ~adds)

    def _project_models(self, models: Bools) -> ProjectionUpdates:
        quadratic = self._quadratic
        targets = np.column_stack([quadratic.response, quadratic.cross_covariance])
        masks = map(self._to_coefficient_mask, (self._units, models))
        return ProjectionUpdates.from_models(quadratic.factor, targets, *masks)

    def _list_models(self) -> Bools:
        """List the models that satisfy the clauses: all of them, or those within two moves."""
        selector, units = self._selector, self._units
        neighbourhood = Neighbourhood(selector.rules, units)
        included = set(np.flatnonzero(units).tolist())
        if selector.counts.total <= MAX_ENUMERATED_MODELS:
            models = iter_admissible_models(selector.rules, selector.sizes)
            return neighbourhood.apply_moves([frozenset(included ^ set(m)) for m in models])
        singles = neighbourhood.list_single_moves()
        drops = [move for move in singles if move & included]
        additions = [move for move in singles if not move & included]
        if len(singles) > _MAX_PAIRED_MOVES:
            count = max(_MAX_PAIRED_MOVES // 2, _MAX_PAIRED_MOVES - len(additions))
            drops = self._sort_moves(neighbourhood, drops)[:count]
            additions = self._sort_moves(neighbourhood, additions)[: _MAX_PAIRED_MOVES - len(drops)]
        pairs = [*combinations(drops, 2), *((a, b) for a in drops for b in additions)]
        pairs += () if self._quadratic.is_projection else combinations(additions, 2)
        unions = dict.fromkeys(first | second for first, second in pairs)
        window = slice(max(self._size - _SIZE_WINDOW, 0), self._size + _SIZE_WINDOW + 1)
        incumbents = selector.search.units[window][np.isfinite(selector.ml_set.loss[window])]
        moves = [frozenset(np.flatnonzero(model != units).tolist()) for model in incumbents]
        moves += [*singles, *map(neighbourhood.complete_move, unions)]
        return neighbourhood.apply_moves(dict.fromkeys(moves))

    def _sort_moves(self, neighbourhood: Neighbourhood, moves: list[Move]) -> list[Move]:
        """Sort `moves` by increasing loss, omitting any that changes no column."""
        models = neighbourhood.apply_moves(moves)
        masks, chosen = map(self._to_coefficient_mask, (models, self._units))
        indices = np.flatnonzero((masks != chosen).any(axis=1))
        updates = self._project_models(models[indices])
        changes = updates.compute_changes(updates.coordinates[:, 0], updates.coordinates[:, 0])
        return [moves[index] for index in indices[changes.argsort(kind="stable")]]

    def _choose_refits(self, models: Bools) -> Ints:
        """Return the rivals that can determine an end of a truncation near an estimate."""
        selector, root, updates = self._selector, self._quadratic.root, self._updates
        residuals, norms = updates.coordinates[:, 0], np.linalg.norm(root, axis=1)
        error = _APPROXIMATION_ERROR * np.add.reduceat(residuals**2, updates.starts)
        min_margin = _TIE_TOLERANCE * self._loss_unit
        low, high = (np.maximum(self._margin + sign * error, min_margin) for sign in (-1, 1))
        radius = 2 * compute_radius(0.005, max(selector.dimensions.df, 1), np.inf)
        is_needed = ~self._to_coefficient_mask(models)[:, self._quadratic.is_infinite].all(axis=1)
        for slope, curvature in self._iterate_quadratics(
            np.eye(len(root))[norms > 0] / norms[norms > 0, None]
        ):
            index, *ends = find_excluded_intervals(low, slope[:-1], curvature[:-1])
            near, far = find_excluded_intervals(high, slope[:-1], curvature[:-1])[1:]
            for sign in (-1, 1):
                pieces = find_allowed_intervals(sign * near, sign * far).ravel()
                signed = sign * np.array(ends)
                is_allowed = (pieces.searchsorted(signed) % 2 == 1) & (signed < radius)
                is_needed[index[is_allowed.any(axis=0)]] = True
        is_smooth = isinstance(selector.problem.relaxations[-1].objective, SmoothObjective)
        work = selector.obs.n * (len(root) + 10) ** 2 * (1 if is_smooth else _PYTHON_FIT_COST)
        indices = np.flatnonzero(is_needed)
        order = np.argsort(self._margin[indices], kind="stable")
        return indices[order[: min(int(_REFIT_WORK / work), _MAX_REFITS)]]

    def _iterate_quadratics(self, directions: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Yield the slopes and curvatures of the rivals' margins, and last of the chosen model's,
        as the response moves by t times `cross_covariance` times each row of `directions`."""
        updates, is_fixed = self._updates, np.append(self._has_fixed_threshold, -1)
        step = max(_BATCH_ELEMENTS // max(len(updates.signs), 1), 1)
        for start in range(0, len(directions), step):
            batch = directions[start : start + step]
            shifts, residuals = batch @ updates.coordinates[:, 1:].T, updates.coordinates[:, 0]
            changes = np.zeros((2, len(batch), len(is_fixed)))
            changes[0, :, :-1] = updates.compute_changes(shifts, residuals)
            changes[1, :, :-1] = updates.compute_changes(shifts, shifts)
            if not self._quadratic.is_projection:
                outside = batch @ updates.residuals[:, 1:].T
                chosen = [outside @ updates.residuals[:, 0], np.vecdot(outside, outside)]
                changes += np.multiply.outer(chosen, is_fixed)
            yield from zip(*changes, strict=True)

    def find_excluded_shifts(self, directions: Floats) -> list[tuple[Floats, Floats]]:
        """Return the endpoints of the intervals of t in which the choice changes, for each of the
        `directions` of `_iterate_quadratics`."""
        margin = np.append(self._margin, self._chosen_margin)
        is_finite = np.isfinite(margin)
        quadratics = self._iterate_quadratics(directions)
        return [
            find_excluded_intervals(margin[is_finite], slope[is_finite], curvature[is_finite])[1:]
            for slope, curvature in quadratics
        ]


def _compute_thresholds(selector: Selector, criterion: Criterion, size: int) -> Floats:
    """Return, by size, the loss below which a model would displace the choice of `size`."""
    ml_set, dimensions = selector.ml_set, selector.dimensions
    thresholds = criterion.compute_cutoff_bounds(ml_set)
    if isinstance(criterion, PenalizedCriterion):
        # The cutoff bounds of Bridge also cover larger models that would change only AIC's choice.
        scorer = criterion.build_scorer(ml_set)
        thresholds[size:] = scorer.to_loss(scorer.to_score(ml_set.loss)[size])[size:]
    elif isinstance(criterion, CMC) and not criterion.is_loss_based(dimensions):
        # A Wald distance is taken to differ from the loss as it does for the size's best model.
        excess = criterion.compute_statistic(ml_set)[:size] - criterion.compute_cutoff(dimensions)
        with np.errstate(invalid="ignore"):
            thresholds[:size] = ml_set.loss[:size] - excess * dimensions.scale.dispersion
    thresholds[size] = ml_set.loss[size]
    return thresholds


def _make_loss_function(selector: Selector, chosen: Bools) -> Callable[[Bools], float]:
    """Return a function that computes the loss of a unit mask with the search's own fitters."""
    problem = selector.problem
    relaxation, get_fitter = problem.relaxations[-1], cache(problem.make_fitter)

    def build_status(units: Bools) -> Ints:
        return np.where(units, IN, OUT).astype(STATUS)

    if problem.is_relaxed:
        return lambda units: problem.refit_model(build_status(units), relaxation, get_fitter)[0]
    fitter = get_fitter(relaxation.objective)
    start = fitter.fit_model(build_status(chosen))
    return lambda units: fitter.fit_model(build_status(units), start).loss
