"""Calibration tables: observed against predicted means, in quantile bins of the predictions."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.errors import CmcError
from cmcformula.likelihoods.interfaces.outcomes import Outcome
from cmcformula.numerics.linalg import Floats, Ints

CRITICAL_VALUE = float(special.ndtri(0.975))


def assign_bins(values: Floats, weights: Floats, bins: int) -> Ints:
    """Number the non-empty bins of equal weight, in increasing order. Ties share a bin."""
    bins = min(bins, len(weights))
    edges = np.quantile(values, np.arange(1, bins) / bins, method="inverted_cdf", weights=weights)
    # The tolerance keeps the ties between equal rows, which summation order can break.
    return np.unique(np.searchsorted(edges + 1e-13 * np.abs(edges), values), return_inverse=True)[1]


def build_calibration_table(
    outcome: Outcome, predicted: Floats, counts: Ints, bins: int, shrunken: Floats | None = None
) -> pd.DataFrame:
    """Build a table with one row per bin, for each level of `outcome`. `counts` is the number of
    cases in each row of `predicted`. Any `shrunken` predictions are averaged in the same bins."""
    scored = np.isfinite(predicted).all(axis=1)
    if not scored.any():
        raise CmcError("no prediction is finite, so there is nothing to calibrate")
    # get_calibration_data may drop rows and rescale weights, so recover the counts as a ratio.
    per_case = replace(outcome, obs=replace(outcome.obs, weights=outcome.obs.weights / counts))
    case_weights = per_case.get_calibration_data(predicted, scored)[2]
    if shrunken is not None:
        shrunken = outcome.get_calibration_data(shrunken, scored)[0]
    predicted, observed, weights = outcome.get_calibration_data(predicted, scored)
    counts = np.rint(weights / case_weights).astype(np.int64)
    tables = []
    for column, (p, y) in enumerate(zip(predicted.T, observed.T, strict=True)):
        groups = assign_bins(p, weights, bins)
        count, weight = np.bincount(groups, counts).astype(np.int64), np.bincount(groups, weights)
        expected, mean = (np.bincount(groups, weights * values) / weight for values in (p, y))
        squares = np.bincount(groups, (weights * (y - mean[groups])) ** 2 / counts)
        error = np.sqrt(squares * count / np.where(count > 1, count - 1, np.nan)) / weight
        low, high = outcome.compute_interval(mean, weight, error, CRITICAL_VALUE)
        table = pd.DataFrame({"n": count, "predicted": expected, "observed": mean})
        tables.append(table.assign(conf_low=low, conf_high=high))
        if shrunken is not None:
            means = np.bincount(groups, weights * shrunken[:, column]) / weight
            # Relative risks are defined up to a factor, which `observed` fixes.
            scale = weight @ expected / (weight @ means) if outcome.is_ratio else 1
            tables[-1]["shrunken"] = scale * means
    if not outcome.levels:
        return tables[0]
    stacked = pd.concat(tables, keys=outcome.levels, names=["level"])
    return stacked.reset_index(0).reset_index(drop=True)
