"""The chained equations: a Gibbs sampler over the incomplete columns, for a batch of chains."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.imputation.features import FeatureEncoder
from cmcformula.imputation.problem import ImputationProblem
from cmcformula.imputation.regression import (
    CoefficientDraw,
    GroupEffects,
    PosteriorSampler,
    average_groups,
    compute_prior_variance,
    draw_discriminant,
    sum_groups,
)
from cmcformula.imputation.responses import CategoryResponse, WorkingResponse
from cmcformula.imputation.targets import Target, make_target
from cmcformula.likelihoods.rows import Mask, renumber_repeats
from cmcformula.numerics.linalg import Floats, Ints

_MAX_BATCH_CELLS = 1_000_000
_CANDIDATE_COUNT = 8
# Above either limit, discriminant analysis replaces multinomial regression.
_MAX_MULTINOMIAL_COEFFICIENTS, _MAX_MULTINOMIAL_CATEGORIES = 200, 12
_MIN_GROUPS_FOR_MEANS = 8
_FLAT_VARIANCE = 1e4
_RESPONSE_VARIANCE = 25.0
# For a predictor that is constant in the fitted rows, and so has only its prior.
_UNIDENTIFIED_VARIANCE = 0.25
# Effects this diffuse make a Poisson regression equal to the conditional likelihood.
_MATCHED_SET_VARIANCE = 100.0


class _Step(NamedTuple):
    """The update of one column. A *unit* is a row, or a group if the column is constant in it."""

    name: str
    target: Target
    missing_rows: Ints
    units: Ints | None  # the unit of each row, or None if it is the row
    unit_rows: Ints  # a row of each unit
    recipients: Ints  # units
    observed: Ints  # training units
    training: Ints  # training units, observed or not
    needs_outcome_model: bool


class _OutcomeDraw(NamedTuple):
    response: WorkingResponse
    coefficients: CoefficientDraw


def run_chains(
    problem: ImputationProblem,
    rows: Ints,
    is_training: Mask,
    chain_count: int,
    rng: np.random.Generator,
) -> dict[str, Ints]:
    """Return the sources of each column, of shape (chains, rows).

    `rows` may repeat. Only those flagged in `is_training` are fitted, or serve as donors.
    """
    codes = [
        renumber_repeats(groups.codes, rows)
        if groups.is_resampled_whole
        else np.unique(groups.codes[rows], return_inverse=True)[1]
        for groups in problem.groupings
    ]
    sources = {name: column.sources[rows] for name, column in problem.columns.items()}
    steps = [
        _plan_step(problem, name, known, codes, is_training)
        for name, known in sources.items()
        if (known < 0).any()
    ]
    sources = {name: np.tile(known, (chain_count, 1)) for name, known in sources.items()}
    if not steps:
        return sources
    steps.sort(key=lambda step: len(step.missing_rows))
    for step in steps:
        shape = chain_count, len(step.missing_rows)
        sources[step.name][:, step.missing_rows] = rng.choice(step.target.donors, shape)
    encoder = FeatureEncoder(problem, rows, is_training, {k: v[0] for k, v in sources.items()})
    batch_size = max(_MAX_BATCH_CELLS // (encoder.initial.size + len(rows)), 1)
    sweep_count = _count_sweeps(problem, steps, len(rows))
    for start in range(0, chain_count, batch_size):
        batch = {name: values[start : start + batch_size] for name, values in sources.items()}
        _ChainBatch(encoder, codes, batch, rng).run_sweeps(steps, sweep_count)
    return sources


def _plan_step(
    problem: ImputationProblem, name: str, known: Ints, codes: Sequence[Ints], is_training: Mask
) -> _Step:
    column, units, unit_rows = problem.columns[name], None, np.arange(len(known))
    if column.group_index is not None:
        units = codes[column.group_index]
        unit_rows = np.unique(units, return_index=True)[1]
        is_training = np.bincount(units, is_training) > 0
    is_missing = known[unit_rows] < 0
    if not len(observed := np.flatnonzero(is_training & ~is_missing)):
        raise CmcError(
            f"{name} cannot be imputed, because it is missing in all the rows that the imputation "
            "model is fitted to; remove the column"
        )
    return _Step(
        name,
        make_target(column.vector, known[unit_rows[observed]], column.extra_donors),
        np.flatnonzero(known < 0),
        units,
        unit_rows,
        np.flatnonzero(is_missing),
        observed,
        np.flatnonzero(is_training),
        problem.needs_outcome_model(name),
    )


def _count_sweeps(problem: ImputationProblem, steps: Sequence[_Step], row_count: int) -> int:
    """The first sweep is exact for a monotone pattern; convergence slows with the missing data."""
    fraction = len(steps[-1].missing_rows) / row_count
    has_high_missingness = fraction > 0.35
    if problem.outcome and any(step.needs_outcome_model for step in steps):
        is_additive = all(problem.columns[step.name].is_additive for step in steps)
        count = 18 if not is_additive else 12 if problem.groupings else 5
        return max(count, problem.outcome.min_sweep_count) + 10 * has_high_missingness
    pairs = pairwise(step.missing_rows for step in steps)
    if all(not problem.groupings and np.isin(fewer, more).all() for fewer, more in pairs):
        return 1
    return 10 if has_high_missingness else 6 if fraction > 0.15 else 4


class _ChainBatch:
    """Updates `sources` in place, and keeps the encoded predictors `x` consistent with them."""

    def __init__(
        self,
        encoder: FeatureEncoder,
        codes: Sequence[Ints],
        sources: dict[str, Ints],
        rng: np.random.Generator,
    ) -> None:
        self.encoder, self.codes, self.sources, self.rng = encoder, codes, sources, rng
        self.x = np.tile(encoder.initial, (len(next(iter(sources.values()))), 1, 1))
        self.samplers: dict[object, PosteriorSampler] = defaultdict(PosteriorSampler)
        self.outcome_response: WorkingResponse | None = None

    def run_sweeps(self, steps: Sequence[_Step], sweep_count: int) -> None:
        # In the first sweep, a column is a predictor only once it has been imputed.
        for index, step in enumerate(steps):
            donors = self._draw_donors(step, [later.name for later in steps[index:]], False)
            self._assign_donors(step, donors[0])
        needs_model = any(step.needs_outcome_model for step in steps)
        for _ in range(sweep_count - 1):
            model = self._draw_outcome_model() if needs_model else None
            for step in steps:
                donors = self._draw_donors(step, [step.name], step.needs_outcome_model)
                if model and step.needs_outcome_model:
                    self._assign_donors(step, self._choose_by_outcome(step, donors, model))
                else:
                    self._assign_donors(step, donors[0])

    def _assign_donors(self, step: _Step, donors: Ints) -> None:
        rows = step.missing_rows
        self.sources[step.name][:, rows] = donors[:, self._find_recipient_indices(step)]
        columns = self.encoder.find_dependent_columns([step.name])
        values = self.encoder.encode_rows(step.name, rows, self._take_sources(rows))
        self.x[:, columns[:, None], rows] = np.nan_to_num(values)

    def _take_sources(self, rows: Ints) -> dict[str, Ints]:
        return {name: sources[:, rows] for name, sources in self.sources.items()}

    def _find_recipient_indices(self, step: _Step) -> Ints:
        """Return the index in `step.recipients` of each missing row's unit."""
        rows = step.missing_rows
        return np.searchsorted(step.recipients, rows if step.units is None else step.units[rows])

    def _draw_donors(self, step: _Step, excluded: Iterable[str], are_candidates: bool) -> Ints:
        """Draw from the column's regression on the blocks that have no `excluded` column.

        Candidates ignore the response. Their regression is fitted to the imputed units too,
        because the observed ones may have been selected by the response.
        """
        target, fitted = step.target, step.training if are_candidates else step.observed
        if len(target.distinct) == 1:
            return np.full((1, len(self.x), len(step.recipients)), target.donors[0])
        response = target.make_response(self.sources[step.name][:, step.unit_rows[fitted]])
        x, variance, effects = self._build_predictors(step, excluded, not are_candidates, response)
        fitted_x, recipient_x = x.take(fitted, axis=-1), x.take(step.recipients, axis=-1)
        if isinstance(response, CategoryResponse) and _is_too_large(variance):
            coefficients = draw_discriminant(response, fitted_x, self.rng)
            etas = [drawn := coefficients @ fitted_x, drawn, coefficients @ recipient_x]
        else:
            sampler = self.samplers[step.name, are_candidates]
            fitted_effects = effects and effects.take_rows(fitted)
            draw = self._draw_coefficients(sampler, response, fitted_x, variance, fitted_effects)
            etas = [
                sampler.eta,
                draw.compute_eta(fitted_x, fitted_effects),
                draw.compute_eta(recipient_x, effects and effects.take_rows(step.recipients)),
            ]
        count = _CANDIDATE_COUNT if are_candidates else 1
        return target.draw_donors(response, etas, count, self.rng)

    def _draw_coefficients(
        self,
        sampler: PosteriorSampler,
        response: WorkingResponse,
        x: Floats,
        variance: Floats,
        effects: GroupEffects | None,
    ) -> CoefficientDraw:
        is_constant = (x[0] == x[0, :, :1]).all(axis=-1)
        variance = np.where(is_constant, np.minimum(variance, _UNIDENTIFIED_VARIANCE), variance)
        variance[:, 0] = _FLAT_VARIANCE
        return sampler.draw_coefficients(response, x, variance, effects, self.rng)

    def _build_predictors(
        self, step: _Step, excluded: Iterable[str], uses_response: bool, response: WorkingResponse
    ) -> tuple[Floats, Floats, GroupEffects | None]:
        """Return each unit's predictors, their prior variances, and any group effects."""
        encoder, counts = self.encoder, response.observation_counts[:, None]
        is_used = np.ones(self.x.shape[1], dtype=bool)
        is_used[encoder.find_dependent_columns(excluded)] = False
        is_used[encoder.response_columns] = uses_response
        columns = np.flatnonzero(is_used)
        x, width = self.x[:, columns], len(columns)
        variance = np.tile(compute_prior_variance(counts, width), width)
        variance[:, np.isin(columns, encoder.response_columns)] = _RESPONSE_VARIANCE
        effects = self._build_effects(is_used)
        if step.units is not None:
            x, effects = average_groups(x, step.units), None
        for codes in self.codes:
            group_count = codes.max() + 1
            if _MIN_GROUPS_FOR_MEANS <= group_count < len(step.unit_rows):
                # In a multilevel model, a row's value depends on the other rows of its group.
                means = average_groups(x[:, 1:width], codes[step.unit_rows])
                x = np.concatenate([x, means[..., codes[step.unit_rows]]], axis=1)
                limit = compute_prior_variance(np.minimum(counts, group_count), width)
                variance = np.hstack([variance, np.tile(limit, width - 1)])
        if x.shape[1] > 2 * x.shape[2]:
            # A QR factor has the same inner products, and so gives the same ridge regression.
            scaled = x[:, 1:] * np.sqrt(variance[0, 1:, None])
            x = np.concatenate([x[:, :1], np.linalg.qr(scaled, mode="r")], axis=1)
            variance = np.ones((len(counts), x.shape[1]))
        return x, variance, effects

    def _build_effects(self, is_used: Mask) -> GroupEffects | None:
        if not self.codes:
            return None
        columns = self.encoder.effect_columns[is_used[self.encoder.effect_columns]]
        return GroupEffects(self.codes[0], int(self.codes[0].max()) + 1, self.x[:, columns])

    def _draw_outcome_model(self) -> _OutcomeDraw:
        """Draw the regression of the response on all the terms, at the current imputations."""
        encoder, outcome = self.encoder, self.encoder.outcome
        assert outcome is not None
        training = np.flatnonzero(encoder.is_training)
        is_used = ~np.isin(np.arange(self.x.shape[1]), encoder.response_columns)
        x, effects = self.x[:, is_used].take(training, axis=-1), self._build_effects(is_used)
        if effects:
            fixed_variance = _MATCHED_SET_VARIANCE if outcome.is_conditional else None
            effects = effects.take_rows(training)._replace(fixed_variance=fixed_variance)
        response = self.outcome_response or outcome.make_response(encoder.rows[training])
        self.outcome_response = response
        variance = compute_prior_variance(response.observation_counts[:, None], x.shape[1])
        variance = np.tile(variance, x.shape[1])
        draw = self._draw_coefficients(self.samplers[None], response, x, variance, effects)
        response.draw_baseline(draw.compute_eta(x, effects), self.rng)
        return _OutcomeDraw(response, draw)

    def _choose_by_outcome(self, step: _Step, candidates: Ints, model: _OutcomeDraw) -> Ints:
        """Choose among the current donor and `candidates`, by the likelihood of the response.

        This is iterated importance resampling. It leaves invariant the distribution of the column
        given the other predictors and the response.
        """
        encoder = self.encoder
        is_scored = encoder.is_training[step.missing_rows]
        if not is_scored.any():
            return candidates[0]
        current = self.sources[step.name][:, step.unit_rows[step.recipients]]
        candidates = np.concatenate([current[None], candidates])
        rows, indices = step.missing_rows[is_scored], self._find_recipient_indices(step)[is_scored]
        x = self.x[:, : model.coefficients.fixed.shape[-1]].take(rows, axis=-1)
        effects = self._build_effects(np.ones(self.x.shape[1], dtype=bool))
        effects = effects and effects.take_rows(rows)
        sources, columns = self._take_sources(rows), encoder.find_dependent_columns([step.name])
        training_indices, logliks = encoder.is_training.cumsum()[rows] - 1, []
        for donors in candidates:
            sources[step.name] = donors[:, indices]
            x[:, columns] = encoder.encode_rows(step.name, rows, sources)
            effects = effects and effects._replace(columns=x[:, encoder.effect_columns])
            with np.errstate(invalid="ignore"):
                eta = model.coefficients.compute_eta(x, effects)
                logliks.append(model.response.compute_loglik(eta, training_indices))
        # A term can be undefined at a candidate, as log(a - b) is.
        defined = np.where(np.isfinite(logliks), logliks, -np.inf)
        scores = sum_groups(defined, indices, len(step.recipients))
        scores += self.rng.gumbel(size=scores.shape)
        return np.take_along_axis(candidates, scores.argmax(axis=0)[None], axis=0)[0]


def _is_too_large(prior_variance: Floats) -> bool:
    count = len(prior_variance) + 1
    has_many = prior_variance.size > _MAX_MULTINOMIAL_COEFFICIENTS
    return count > _MAX_MULTINOMIAL_CATEGORIES or (count > 3 and has_many)
