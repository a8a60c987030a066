"""The response distributions of the imputation models; `regression` describes the array shapes."""

from abc import ABC, abstractmethod

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints

# Relative to the variance of the response, so that an exact linear relation has a finite weight.
_MIN_DISPERSION = 1e-6
_MAX_LOG_MEAN, _MAX_LOG_ODDS = 50.0, 300.0


class WorkingResponse(ABC):
    """A response on the rows of a regression. `dispersion` is 1 except in a linear model."""

    is_linear = False
    dispersion: Floats = np.ones(1)
    #: For each linear predictor, the number of observations that inform it, such as events.
    observation_counts: Floats

    @abstractmethod
    def initialize_eta(self, chain_count: int) -> Floats:
        """Return the linear predictors of the null model."""

    @abstractmethod
    def compute_derivatives(self, eta: Floats) -> tuple[Floats, Floats]:
        """Return each row's score, and its information matrix on the second and third axes."""

    @abstractmethod
    def compute_loglik(self, eta: Floats, rows: Ints) -> Floats:
        """Return the log-likelihood of each of `rows`, up to a constant. `eta` is for `rows`."""

    def update_dispersion(self, eta: Floats, residual_df: Floats) -> float:
        """Estimate the dispersion, and return the largest change of its logarithm."""
        return 0.0

    def draw_scale(self, residual_df: Floats, rng: np.random.Generator) -> Floats:
        """Draw the dispersion, and return the square root of its ratio to the estimate."""
        return np.ones(len(residual_df))

    def draw_baseline(self, eta: Floats, rng: np.random.Generator) -> None:  # noqa: B027
        """Draw any other parameter of `compute_loglik`, given the drawn linear predictors."""


class NormalResponse(WorkingResponse):
    """`values`, of shape (chains or 1, rows), have a variance of about 1."""

    is_linear = True

    def __init__(self, values: Floats, weights: Floats) -> None:
        self.values, self.weights = values, weights / weights.mean()
        self.observation_counts = np.array([len(weights)])

    def initialize_eta(self, chain_count: int) -> Floats:
        return np.zeros((chain_count, 1, len(self.weights)))

    def compute_derivatives(self, eta: Floats) -> tuple[Floats, Floats]:
        weights = (self.weights / self.dispersion[:, None])[:, None]
        return weights * (self.values[:, None] - eta), weights[:, None]

    def compute_loglik(self, eta: Floats, rows: Ints) -> Floats:
        squares = self.weights[rows] * (self.values[:, rows] - eta[:, 0]) ** 2
        return -0.5 * squares / self.dispersion[:, None]

    def update_dispersion(self, eta: Floats, residual_df: Floats) -> float:
        squares = (self.values - eta[:, 0]) ** 2 @ self.weights
        previous = self.dispersion
        self.dispersion = np.maximum(squares / np.maximum(residual_df, 1), _MIN_DISPERSION)
        return float(np.abs(np.log(self.dispersion / previous)).max())

    def draw_scale(self, residual_df: Floats, rng: np.random.Generator) -> Floats:
        ratio = (df := np.maximum(residual_df, 2)) / rng.chisquare(df)
        self.dispersion = self.dispersion * ratio
        return np.sqrt(ratio)


def compute_probabilities(eta: Floats) -> Floats:
    """Return the probability of every category, from log odds against the first."""
    eta = np.concatenate([np.zeros_like(eta[:, :1]), eta], axis=1)
    odds = np.exp(np.maximum(eta - eta.max(axis=1, keepdims=True), -_MAX_LOG_ODDS))
    return odds / odds.sum(axis=1, keepdims=True)


class CategoryResponse(WorkingResponse):
    """`counts` has shape (chains or 1, categories, rows). `offset` adds to the log odds."""

    def __init__(self, counts: Floats, offset: Floats | None = None) -> None:
        self.counts, self.trials = counts, counts.sum(axis=1, keepdims=True)
        self.offset = np.zeros(counts.shape[-1]) if offset is None else offset
        self.totals = counts.sum(axis=-1).mean(axis=0) + 0.5
        self.observation_counts = np.minimum(self.totals[1:], self.totals[0])

    def initialize_eta(self, chain_count: int) -> Floats:
        log_odds = np.log(self.totals[1:, None] / self.totals[0]) - self.offset.mean()
        return np.tile(log_odds, (chain_count, 1, len(self.offset)))

    def compute_derivatives(self, eta: Floats) -> tuple[Floats, Floats]:
        probabilities = compute_probabilities(eta + self.offset)[:, 1:]
        expected, identity = self.trials * probabilities, np.eye(eta.shape[1])[:, :, None]
        information = expected[:, :, None] * (identity - probabilities[:, None])
        return self.counts[:, 1:] - expected, information

    def compute_loglik(self, eta: Floats, rows: Ints) -> Floats:
        logs = np.log(compute_probabilities(eta + self.offset[rows]))
        return (self.counts[..., rows] * logs).sum(axis=1)


class CountResponse(WorkingResponse):
    """Non-negative `values` with a log link and variance mu + overdispersion * mu ** 2."""

    def __init__(self, values: Floats, offset: Floats) -> None:
        self.values, self.offset = values, offset[None]
        self.overdispersion = np.full((1, 1), _MIN_DISPERSION)
        self.observation_counts = np.array([min(values.sum(), len(values))])

    def initialize_eta(self, chain_count: int) -> Floats:
        log_rate = np.log((self.values.sum() + 0.5) / np.exp(self.offset).sum())
        return np.full((chain_count, 1, len(self.values)), log_rate)

    def _compute_mean(self, eta: Floats, rows: Ints | slice = slice(None)) -> Floats:
        return np.exp(np.minimum(eta[:, 0] + self.offset[:, rows], _MAX_LOG_MEAN))

    def compute_derivatives(self, eta: Floats) -> tuple[Floats, Floats]:
        mean = self._compute_mean(eta)
        ratio = 1 + self.overdispersion * mean
        return ((self.values - mean) / ratio)[:, None], (mean / ratio)[:, None, None]

    def compute_loglik(self, eta: Floats, rows: Ints) -> Floats:
        values, alpha = self.values[rows], self.overdispersion
        penalty = (values + 1 / alpha) * np.log1p(alpha * self._compute_mean(eta, rows))
        return values * eta[:, 0] - penalty

    def update_dispersion(self, eta: Floats, residual_df: Floats) -> float:
        mean, alpha = self._compute_mean(eta), self.overdispersion
        inflation = len(self.values) / np.maximum(residual_df, 1)[:, None]
        excess = inflation * (self.values - mean) ** 2 - mean
        weights = (1 + alpha * mean) ** -2.0
        estimate = (weights * excess).sum(axis=1) / (weights * mean**2).sum(axis=1)
        self.overdispersion = np.maximum(estimate[:, None], _MIN_DISPERSION)
        return float(np.abs(np.log(weights) / 2 + np.log1p(self.overdispersion * mean)).mean())


class BreslowHazard:
    """The cumulative hazard by stratum, for the columns of Surv()."""

    def __init__(self, response: Floats, strata: Ints) -> None:
        times, self.events = response[:, :-1], response[:, -1]
        # Times are replaced by ranks from 1, and each stratum gets a separate range of keys.
        ranks = np.unique(times, return_inverse=True)[1].reshape(times.shape) + 1
        origins = strata * (ranks.max() + 1)
        stops, starts = origins + ranks[:, -1], origins + ranks[:, 0] * (times.shape[1] == 2)
        keys, self.event_counts = np.unique(stops[self.events > 0], return_counts=True)
        self.first, self.end = np.searchsorted(keys, [starts, stops], side="right")

    def compute_hazards(self, risks: Floats, event_counts: Floats | None = None) -> Floats:
        """Return the baseline hazard that each row accumulates, given the rows' relative risks."""
        size = len(self.event_counts) + 1
        changes = np.bincount(self.first, risks, size) - np.bincount(self.end, risks, size)
        # The lower limit guards against cancellation in the running sum.
        totals = np.maximum(changes.cumsum()[:-1], risks.min())
        counts = self.event_counts if event_counts is None else event_counts
        cumulative = np.r_[0, (counts / totals).cumsum()]
        return cumulative[self.end] - cumulative[self.first]


class EventResponse(CountResponse):
    """Events under proportional hazards: Poisson counts, whose exposure is the baseline hazard."""

    def __init__(self, risk_sets: BreslowHazard, offset: Floats) -> None:
        super().__init__(risk_sets.events, offset)
        self.risk_sets, self.model_offset = risk_sets, offset - offset.mean()

    def initialize_eta(self, chain_count: int) -> Floats:
        return np.zeros((chain_count, 1, len(self.values)))

    def compute_derivatives(self, eta: Floats) -> tuple[Floats, Floats]:
        self._update_offset(eta, [None] * len(eta))
        return super().compute_derivatives(eta)

    def update_dispersion(self, eta: Floats, residual_df: Floats) -> float:
        return 0.0

    def draw_baseline(self, eta: Floats, rng: np.random.Generator) -> None:
        counts = self.risk_sets.event_counts
        self._update_offset(eta, list(rng.gamma(counts, size=(len(eta), len(counts)))))

    def _update_offset(self, eta: Floats, event_counts: list[Floats] | list[None]) -> None:
        risks = np.exp(np.clip(eta[:, 0] + self.model_offset, -_MAX_LOG_MEAN, _MAX_LOG_MEAN))
        hazards = np.array([*map(self.risk_sets.compute_hazards, risks, event_counts, strict=True)])
        self.offset = self.model_offset + np.log(np.maximum(hazards, np.finfo(float).tiny))
