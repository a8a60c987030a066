"""R's column statistics and scaling. `state` stores the fitted values for prediction."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula.coding.vectors import FALSE, TRUE, Vector
from cmcformula.formula.evaluation.bases import TransformState, get_observed_values
from cmcformula.numerics.linalg import Floats

type Statistic = Callable[[Floats], float | Floats]
_QUARTILES = Vector(np.linspace(0, 1, 5))


def _compute_exact_sum(values: Floats) -> Fraction | float:
    """Compute the exact sum, unless it may overflow; a vectorized math.fsum.

    Adding and subtracting a large power of two rounds all values to a common grid, on which
    summation is exact (Rump, Ogita and Oishi, 2008). The loop then sums the rounding residuals.
    """
    total = Fraction()
    while largest := float(np.abs(values).max(initial=0)):
        if not (bound := 2 * len(values) * largest) < 1e307:
            return float(values.sum())
        shift = math.ldexp(1, math.frexp(bound)[1])
        rounded = (values + shift) - shift
        total += Fraction(rounded.sum())
        values = values - rounded
    return total


def _compute_mean(values: Floats) -> float:
    """Compute the correctly rounded mean, so x > mean(x) is reliable for evenly spaced x."""
    return float(_compute_exact_sum(values) / len(values))


def _compute_quantiles(probs: Floats, values: Floats) -> Floats:
    """Compute type 7 quantiles with R's rounding, which assigns values at a break to intervals."""
    fraction, index = np.modf(1 + (len(values) - 1) * probs)
    below, above = np.sort(values)[np.array([index - 1, index - (fraction == 0)], dtype=np.intp)]
    return np.where(below == above, below, (1 - fraction) * below + fraction * above)


def _compute_variance(values: Floats) -> float:
    return float(values.var(ddof=1)) if len(values) > 1 else np.nan


STATISTICS: dict[str, Callable[[Floats], float]] = {
    "mean": _compute_mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "sum": lambda values: float(_compute_exact_sum(values)),
    "var": _compute_variance,
    "sd": lambda values: _compute_variance(values) ** 0.5,
    "IQR": lambda values: np.ptp(_compute_quantiles(np.array([0.25, 0.75]), values)),
}


def evaluate_summary(
    function: Statistic, /, state: TransformState, x: Vector, *, na_rm: Vector = FALSE
) -> Vector:
    if not state:
        if x.is_missing().any() and not na_rm.to_bool("na.rm"):
            raise CmcError("some values are missing; add na.rm = TRUE")
        state["value"] = Vector(np.atleast_1d(function(get_observed_values(x))))
    return state["value"]


def evaluate_quantile(
    state: TransformState, x: Vector, probs: Vector = _QUARTILES, na_rm: Vector = FALSE
) -> Vector:
    if not (np.abs(probs.to_numeric() - 0.5) <= 0.5).all():
        raise CmcError("probs must lie between 0 and 1")
    return evaluate_summary(partial(_compute_quantiles, probs.to_numeric()), state, x, na_rm=na_rm)


def evaluate_unique(state: TransformState, x: Vector) -> Vector:
    if not state:
        values = x.values if x.is_labelled else x.to_numeric()
        first = np.sort(np.unique(values, return_index=True)[1])
        state["value"] = replace(x, values=values[first], names=())
    return state["value"]


def evaluate_rank(state: TransformState, x: Vector, na_last: Vector = TRUE) -> Vector:
    """Rank `x` with averaged ties; a new value ranks midway between its fitted neighbours."""
    values = x.to_numeric()
    if not state:
        if x.is_missing().any() and na_last.levels != ("keep",):
            raise CmcError('some values are missing; add na.last = "keep"')
        state["sorted"] = np.sort(values[~x.is_missing()])
    lower = np.searchsorted(state["sorted"], values, "left")
    upper = np.searchsorted(state["sorted"], values, "right")
    return Vector(np.where(x.is_missing(), np.nan, (lower + upper + 1) / 2))


def standardize_column(
    state: TransformState, x: Vector, center: Vector = TRUE, scale: Vector = TRUE
) -> Vector:
    if not state:
        values, location, divisor = get_observed_values(x), 0.0, 1.0
        if center.kind != "logical":
            location = center.to_scalar("center")
        elif center.to_bool("center"):
            location = _compute_mean(values)
        if scale.kind != "logical":
            divisor = scale.to_scalar("scale")
        elif scale.to_bool("scale"):
            divisor = np.sqrt(np.sum((values - location) ** 2) / max(len(values) - 1, 1))
            if divisor <= 1e-15 * abs(location):
                raise CmcError("a constant cannot be scaled; remove it from the formula")
        state.update(middle=location, spread=divisor)
    return Vector((x.to_numeric() - state["middle"]) / state["spread"])
