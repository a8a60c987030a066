"""Checks that a translated model is the one that statsmodels fitted."""

from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.inference.projections import normalize_columns
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.numerics.linalg import Floats, compute_r_factor

# Allows for columns that were computed in single precision.
_SPAN_TOLERANCE = 1e-5
# In standard errors. It allows for the convergence tolerances of statsmodels' optimisers.
_COEFFICIENT_TOLERANCE = 0.05


def has_same_span(first: Floats, second: Floats) -> bool:
    """Return whether the columns of two matrices span the same space."""
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return False
    left, right = np.hsplit(compute_r_factor([first, second]), [first.shape[1]])
    for basis, targets in ((left, right), (right, left)):
        errors = np.linalg.norm(targets - basis @ _solve_coding(basis, targets), axis=0)
        if (errors > _SPAN_TOLERANCE * np.linalg.norm(targets, axis=0)).any():
            return False
    return True


@np.errstate(all="ignore")
def has_stopped_early(result: Any, model: Fitted) -> bool:
    """Return whether the optimiser of `result` terminated before the maximum of `model`."""
    # Least squares has no optimiser, and a mixed model's free= constrains its maximum.
    if hasattr(result, "ssr") or getattr(result, "freepat", None) is not None:
        return False
    if not getattr(result, "converged", True):
        return True
    # A GLM's log-likelihood depends on how its dispersion is estimated, and its deviance does not.
    if hasattr(result, "deviance"):
        return not result.deviance <= model.estimate.deviance
    return not result.llf >= model.estimate.loglik


def _solve_coding(basis: Floats, targets: Floats) -> Floats:
    normalized, norms = normalize_columns(basis)
    return np.linalg.lstsq(normalized, targets, rcond=1e-13)[0] / norms[:, None]


class Comparison:
    """Expresses the estimates of a statsmodels result in the coding of the full `model`.

    `exog` is the result's model matrix on the rows of `model`. `adds_intercept` is True if only
    `model` has a column of ones, to which its class gives no coefficient.
    """

    def __init__(self, model: Fitted, exog: Floats, adds_intercept: bool) -> None:
        x, coefficients = model.matrix.values, model.layout.coefficients
        if not has_same_span(x, np.hstack([x[:, :adds_intercept], exog])):
            raise CmcError(
                f"the columns of {model.design.formula} are not those that statsmodels fitted. If "
                "the data have changed since, refit the result; otherwise call cmc(formula, data)"
            )
        self._is_compared = model.is_estimable & [c.column is not None for c in coefficients]
        compared: list[Any] = [
            c for c, flag in zip(coefficients, self._is_compared, strict=True) if flag
        ]
        columns = sorted({*range(adds_intercept), *(c.column for c in compared)})
        factor = compute_r_factor([x[:, columns], exog])
        coding = _solve_coding(*np.hsplit(factor, [len(columns)]))
        self._coding = coding[[columns.index(c.column) for c in compared]]
        levels = list(dict.fromkeys(c.y_level for c in compared))
        self._levels = [levels.index(c.y_level) for c in compared]

    def _compute_errors(self, model: Fitted) -> Floats:
        variances = np.zeros(len(model.is_estimable))
        covariance = model.likelihood.covariance(model.matrix.values, model.estimate)
        variances[model.is_estimable] = covariance.diagonal()
        return np.sqrt(np.abs(variances[self._is_compared]))

    def has_same_coefficients(self, model: Fitted, params: Any) -> bool:
        """Return whether `params`, with a column for each linear predictor, are those of `model`.

        With the same columns and offset, equal coefficients give equal fitted values.
        """
        by_level = np.reshape(params, (self._coding.shape[1], -1))[:, self._levels]
        expected, actual = (
            np.vecdot(self._coding, by_level.T),
            model.estimate.coef[self._is_compared],
        )
        tolerance = _COEFFICIENT_TOLERANCE * self._compute_errors(model)
        tolerance += 1e-8 * np.abs(actual).max(initial=0)
        return bool(np.isfinite(expected).all() and not (abs(actual - expected) > tolerance).any())

    def compute_error_mismatch(self, model: Fitted, covariance: Floats) -> float:
        """Return the largest relative difference from the standard errors of `covariance`."""
        expected = np.sqrt(np.abs(np.vecdot(self._coding @ covariance, self._coding)))
        with np.errstate(all="ignore"):
            differences = np.abs(self._compute_errors(model) / expected - 1)
        return float(np.nan_to_num(differences, nan=np.inf).max(initial=0))
