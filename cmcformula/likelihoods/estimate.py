"""The immutable records of a fit: its estimate, and the parameters that prediction reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The maximum likelihood fit of one model. A subclass can add fields for its likelihood.

    Attributes
    ----------
    coef
        In the order of `Likelihood.coefficients`; NaN where a column is aliased.
    loglik, deviance
        The limiting values if `unbounded`. The deviance defaults to -2 loglik.
    converged
        Whether the optimiser converged. If not, the search does not use the fit as a bound.
    unbounded
        Whether some coefficients diverge to infinity, as under separation.
    """

    coef: Floats
    loglik: float
    deviance: float = np.nan
    converged: bool = True
    iterations: int = 0
    unbounded: bool = False

    def __post_init__(self) -> None:
        if np.isnan(self.deviance):
            object.__setattr__(self, "deviance", -2 * self.loglik)

    @property
    def rank(self) -> int:
        """The number of estimable coefficients."""
        return int(np.count_nonzero(~np.isnan(self.coef)))


class Coefficient(NamedTuple):
    """A coefficient's row in `tidy`, and the column that it multiplies (None for a threshold).

    If a column has several coefficients, `y_level` identifies the linear predictor of each.
    """

    term: str
    column: int | None
    y_level: str | None = None

    @property
    def label(self) -> str:
        return self.term if self.y_level is None else f"{self.y_level}:{self.term}"


@dataclass(frozen=True)
class Parameters:
    """The inputs of prediction. They include no rows, so they can be saved.

    ``root @ root.T`` is the covariance of the estimable coefficients; `root` is more accurate on
    ill-conditioned designs. `extras` is the result of `Likelihood.compute_extras`.
    """

    layout: Sequence[Coefficient]
    coef: Floats
    root: Floats | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)

    def multiply_columns(self, x: Floats, values: Floats, y_level: str | None = None) -> Floats:
        """Multiply one linear predictor's columns by `values`, one per estimable coefficient."""
        layout = list(compress(self.layout, ~np.isnan(self.coef)))
        indices = [i for i, c in enumerate(layout) if c.column is not None and c.y_level == y_level]
        by_column = np.zeros((x.shape[1], *values.shape[1:]))
        by_column[np.array([layout[i].column for i in indices], dtype=int)] = values[indices]
        return x @ by_column

    def compute_linear_predictor(self, x: Floats, y_level: str | None = None) -> Floats:
        """Compute the linear predictor without the offset. Aliased coefficients count as 0."""
        return self.multiply_columns(x, self.coef[~np.isnan(self.coef)], y_level)

    def compute_std_errors(self, x: Floats, y_level: str | None = None) -> Floats:
        """Compute the standard errors of the linear predictor."""
        assert self.root is not None
        return np.linalg.norm(self.multiply_columns(x, self.root, y_level), axis=1)


@dataclass(frozen=True)
class Ensemble:
    """The `Parameters` of many models in one coding, with a row of `coef` for each."""

    layout: Sequence[Coefficient]
    coef: Floats
    extras: Sequence[Mapping[str, Any]]

    def __iter__(self) -> Iterator[Parameters]:
        for coef, extras in zip(self.coef, self.extras, strict=True):
            yield Parameters(self.layout, coef, None, extras)


def compute_covariance_root(cov: Floats) -> Floats:
    """Compute L such that L L' is `cov`, accurately for any scaling of the coefficients."""
    if not np.isfinite(cov).all():
        return np.full_like(cov, np.nan)
    errors = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), 1))
    values, vectors = np.linalg.eigh(cov / np.outer(errors, errors))
    return errors[:, None] * vectors * np.sqrt(np.maximum(values, 0))
