"""The columns to impute: the regression that suits each, and draws of its values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from cmcformula.formula.coding.vectors import Vector
from cmcformula.imputation.responses import (
    CategoryResponse,
    NormalResponse,
    WorkingResponse,
    compute_probabilities,
)
from cmcformula.imputation.scaling import standardize_columns
from cmcformula.numerics.linalg import Floats, Ints

# Numbers with at most this many distinct values are imputed as categories, since they may be codes.
_MAX_NUMERIC_CATEGORIES = 5
# An ordered factor with more levels than this is imputed by its ranks.
_MAX_ORDERED_CATEGORIES = 10
# A value with a larger fraction of the rows, such as a frequent zero, is a point mass.
_POINT_MASS_FRACTION = 0.1
_DONOR_RADIUS = 5
_BANDWIDTH = 0.6  # relative to the residual standard deviation
_CALIBRATION_STEPS = 4


class DonorPool:
    """A column's `values` on all rows, and the `donors`: the rows whose values may be copied."""

    def __init__(self, values: Floats, donors: Ints) -> None:
        self.values, self.donors = values, donors[np.argsort(values[donors], kind="stable")]
        self.distinct, self.starts, self.counts = np.unique(
            values[self.donors], return_index=True, return_counts=True
        )

    def choose_donors(self, indices: Ints, rng: np.random.Generator) -> Ints:
        """Choose a random donor that has each value ``distinct[indices]``."""
        offsets = (rng.random(indices.shape) * self.counts[indices]).astype(np.intp)
        return self.donors[self.starts[indices] + offsets]


class Target(DonorPool, ABC):
    """A column to impute, with its regression."""

    @abstractmethod
    def make_response(self, sources: Ints) -> WorkingResponse:
        """Return the values of the rows `sources`, of shape (chains, rows), as a response."""

    @abstractmethod
    def draw_donors(
        self,
        response: WorkingResponse,
        etas: Sequence[Floats],
        count: int,
        rng: np.random.Generator,
    ) -> Ints:
        """Draw donors of shape (count, chains, recipients).

        `etas` are the linear predictors of `response` at the estimated and at the drawn
        coefficients, and those of the recipients at the drawn coefficients.
        """


def make_target(vector: Vector, donors: Ints, extra_donors: Sequence[int]) -> Target:
    count = len(np.unique(vector.values[donors]))
    limit = _MAX_ORDERED_CATEGORIES if vector.kind == "ordered" else _MAX_NUMERIC_CATEGORIES
    is_unordered = vector.is_categorical and vector.kind != "ordered"
    if is_unordered or count <= limit:
        return CategoryTarget(vector.values.reshape(-1), donors)
    return NumberTarget(vector.values.reshape(-1), donors, extra_donors)


class CategoryTarget(Target):
    """Multinomial logistic regression. The most frequent category is the baseline."""

    def __init__(self, values: Floats, donors: Ints) -> None:
        super().__init__(values, donors)
        order = np.argsort(-self.counts, kind="stable")
        self.distinct, self.starts = self.distinct[order], self.starts[order]
        self.counts = self.counts[order]

    def make_response(self, sources: Ints) -> CategoryResponse:
        return CategoryResponse(1.0 * (self.values[sources][:, None] == self.distinct[:, None]))

    def draw_donors(
        self,
        response: WorkingResponse,
        etas: Sequence[Floats],
        count: int,
        rng: np.random.Generator,
    ) -> Ints:
        assert isinstance(response, CategoryResponse)
        _, drawn, recipients = etas
        # The normal approximation overstates the probability of a rare category, so the intercepts
        # are drawn again given the slopes, by matching a draw of the category totals.
        totals = response.counts.sum(axis=-1, keepdims=True)
        probabilities, factors = compute_probabilities(drawn), np.ones_like(totals)
        for _ in range(_CALIBRATION_STEPS):
            expected = factors * (probabilities @ (1 / (factors.mT @ probabilities)).mT)
            factors *= (totals + 0.1) / (expected + 0.1)
        probabilities *= factors / (factors.mT @ probabilities)
        information = (probabilities * (1 - probabilities)).sum(axis=-1, keepdims=True) + 0.5
        size = information / (1 - (totals + 0.1) / (totals + 0.1).sum(axis=1, keepdims=True))
        logs = np.log(factors * rng.gamma(size) / size)
        cumulative = compute_probabilities(recipients + logs[:, 1:] - logs[:, :1]).cumsum(axis=1)
        uniform = rng.random((count, len(drawn), 1, recipients.shape[-1]))
        return self.choose_donors((uniform > cumulative[:, :-1]).sum(axis=2), rng)


class NumberTarget(Target):
    """Linear regression, plus the residual of a row with a similar prediction.

    The sum is replaced by the nearest observed value. If the column has a point mass, the similar
    row's value is copied instead, which is predictive mean matching.
    """

    def __init__(self, values: Floats, donors: Ints, extra_donors: Sequence[int] = ()) -> None:
        super().__init__(standardize_columns(values[None], donors)[0], donors)
        self.has_point_mass = self.counts.max() > max(_POINT_MASS_FRACTION * len(donors), 2)
        self.extended = (
            DonorPool(self.values, np.r_[donors, extra_donors]) if extra_donors else None
        )

    def make_response(self, sources: Ints) -> NormalResponse:
        return NormalResponse(self.values[sources], np.ones(sources.shape[1]))

    def draw_donors(
        self,
        response: WorkingResponse,
        etas: Sequence[Floats],
        count: int,
        rng: np.random.Generator,
    ) -> Ints:
        assert isinstance(response, NormalResponse)
        fitted, drawn, predicted = (eta[:, 0] for eta in etas)
        if self.has_point_mass:
            values = response.values.ravel()[self._match_rows(drawn, predicted, count, rng)]
        else:
            # Shrinkage makes residuals increase with the fitted values, so that trend is removed.
            residuals, centred = response.values - fitted, fitted - fitted.mean(1, keepdims=True)
            slopes = np.vecdot(centred, residuals) / (np.vecdot(centred, centred) + 1e-12)
            residuals -= slopes[:, None] * centred
            residuals *= np.sqrt(response.dispersion / (np.mean(residuals**2, 1) + 1e-30))[:, None]
            errors = residuals.ravel()[self._match_rows(fitted, predicted, count, rng)]
            if self.extended and count > 1:
                # Smoothing extends the tails beyond the range of the current values.
                noise = np.sqrt(response.dispersion)[:, None] * rng.standard_normal(errors.shape)
                errors = math.sqrt(1 - _BANDWIDTH**2) * errors + _BANDWIDTH * noise
            values = predicted + errors
        pool: DonorPool = self.extended if self.extended and count > 1 else self
        return pool.choose_donors(_find_nearest(pool.distinct, values), rng)

    def _match_rows(
        self, fitted: Floats, predicted: Floats, count: int, rng: np.random.Generator
    ) -> Ints:
        """Draw `count` flat indices into `fitted` that are close in rank to each of `predicted`."""
        chains, size = np.arange(len(fitted))[:, None], fitted.shape[1]
        # Each chain gets a separate range of values, so that one sort serves all.
        low, high = fitted.min(), fitted.max()
        shifts, starts = (2 * (high - low) + 1) * chains, size * chains
        fitted, predicted = (fitted + shifts).ravel(), predicted.clip(low, high) + shifts
        if self.has_point_mass:
            # Copied values hardly vary with the drawn coefficients, so their rows are resampled.
            order = (starts + rng.integers(size, size=(len(chains), size))).ravel()
        else:
            order = rng.permutation(fitted.size)
        fitted = fitted[order := order[np.argsort(fitted[order])]]
        if count > 1 and not self.has_point_mass:
            # Candidates must cover the tails, where the response's likelihood may be highest.
            ranks, radius = np.searchsorted(fitted, predicted), _DONOR_RADIUS + size // 4
        else:
            # Among tied predictions, as from categorical predictors, the rank is random.
            nearest = fitted[_find_nearest(fitted, predicted)]
            ranks = rng.integers(*np.searchsorted(fitted, [nearest - 1e-9, nearest + 1e-9]))
            radius = _DONOR_RADIUS + math.isqrt(size) * (count > 1)
        if count == 1 and not self.has_point_mass:
            # If recipients outnumber the observed rows, a wider radius limits residual reuse.
            bounds = np.searchsorted(np.sort(ranks, axis=None), [ranks - radius, ranks + radius])
            radius += 2 * (bounds[1] - bounds[0])
        first, end = (
            np.maximum(ranks - radius, starts),
            np.minimum(ranks + radius + 1, starts + size),
        )
        return order[first + (rng.random((count, *ranks.shape)) * (end - first)).astype(np.intp)]


def _find_nearest(increasing: Floats, values: Floats) -> Ints:
    return np.searchsorted((increasing[1:] + increasing[:-1]) / 2, values)
