"""Disclosure control: what a saved model omits so that no fitted row can be recovered."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cmcformula.formula.design.columns import ColumnSpec
from cmcformula.formula.design.groups import Grouping
from cmcformula.formula.design.redaction import MIN_CASE_COUNT, MIN_ROW_COUNT
from cmcformula.formula.design.reference_grid import collect_data_columns
from cmcformula.likelihoods.interfaces.prediction_model import RedactedModel
from cmcformula.likelihoods.rows import Codes, Mask, is_whole
from cmcformula.numerics.linalg import (
    Floats,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted

# Above this leverage, the coefficients disclose a row's response and the covariance its predictors.
_MAX_LEVERAGE = 0.99
_BLOCK_ROW_COUNT = 4096


def count_cases(model: Fitted) -> Floats:
    """Return each row's binomial trials or frequency weight; otherwise 1, or 0 if it is unused.

    Survey weights, precision weights and exposures do not count cases.
    """
    likelihood, weights = model.likelihood, model.obs.weights
    has_trials = likelihood.make_prediction_model().has_trial_weights
    counts = weights if has_trials else likelihood.make_fold_scorer().frequency_weights
    if counts is None or model.design.survey_weights is not None or not is_whole(counts):
        return (weights > 0).astype(float)
    return np.rint(counts)


def find_pooling_disclosures(model: Fitted, case_counts: Floats) -> Iterator[str]:
    """Describe the disclosure by the between-imputation covariance, a sum over the imputed rows."""
    if 0 < case_counts[find_imputed_values(model).any(axis=1)].sum() < MIN_CASE_COUNT:
        yield (
            f"under {MIN_CASE_COUNT} rows have imputed values, so the variance between imputations "
            "is theirs alone; fitting the complete rows avoids that"
        )


def find_imputed_values(model: Fitted) -> Mask:
    """Return whether each row's response, offset, columns and random slopes vary by imputation."""
    if not model.imputations:
        return np.zeros((len(model.obs.weights), 0), bool)
    first, others = _stack_values(model.imputations[0]), map(_stack_values, model.imputations[1:])
    return reduce(np.logical_or, (each != first for each in others), np.zeros(first.shape, bool))


def _stack_values(model: Fitted) -> Floats:
    slopes = (term.values for term in model.design.random)
    return np.column_stack([model.design.response, model.obs.offset, model.matrix.values, *slopes])


def compute_equation_limit(model: Fitted, case_counts: Floats) -> float:
    """Compute the number of fitted values, of all submodels together, that may determine a row.

    That is at most the data's number of values. For independent rows, each coefficient is also a
    linear equation in the counts of the N possible combinations of the predictors' values. If s
    of them occur, non-negative least squares needs at least about s (1 + ln(N / s)) equations.
    """
    value_count = float(case_counts.sum() * (len(model.matrix.names) + 1))
    if model.design.random or model.obs.y.ndim > 1:
        return value_count
    columns = collect_data_columns((model.imputations or (model,))[0].design, case_counts).values()
    factors = [pd.factorize(c.vector.values, use_na_sentinel=False)[0] for c in columns]
    if not factors:
        return value_count
    counts = np.bincount(cross_codes(factors), case_counts[case_counts > 0])
    if counts.min() >= MIN_CASE_COUNT:
        return value_count
    log_ratio = sum(np.log(codes.max() + 1) for codes in factors) - np.log(len(counts))
    return min(value_count, len(counts) * (1 + log_ratio))


def find_disclosures(model: Fitted, case_counts: Floats) -> Iterator[str]:
    """Describe each way in which the coefficients and their covariance disclose rows."""
    design, x, spec = model.design, model.matrix.values, model.design.spec
    if (total := case_counts.sum()) - model.estimate.rank < MIN_CASE_COUNT:
        yield f"the model has only {total:.0f} rows for {model.estimate.rank} coefficients"
    counts = model.likelihood.make_prediction_model().count_outcomes(model, case_counts)
    is_rare = counts is not None and counts.min() < MIN_CASE_COUNT
    if is_rare or (counts is None and _is_nearly_constant(model.obs.y, case_counts)):
        yield f"the response has a level or outcome with under {MIN_CASE_COUNT} rows"
    for columns in (spec.fixed, *(effects.columns for effects in spec.random)):
        for label, cells in iterate_cells(columns, design.positions):
            if np.bincount(cells, case_counts).min() < MIN_CASE_COUNT:
                yield f"{label} has a level with under {MIN_CASE_COUNT} rows"
    for name, column in zip(model.matrix.names, x.T, strict=True):
        if _is_nearly_constant(column, case_counts):
            yield f"the column {name} is constant in all but under {MIN_CASE_COUNT} rows"
    if _compute_max_leverage(x, model.obs.weights, case_counts) > _MAX_LEVERAGE:
        yield f"a row has leverage above {_MAX_LEVERAGE}, so it determines a coefficient alone"


def _is_nearly_constant(values: Floats, case_counts: Floats) -> bool:
    """Return whether 1 to MIN_CASE_COUNT - 1 cases differ from the mode of `values`."""
    # If so, the mode is the majority of any 2 * MIN_CASE_COUNT - 1 rows, and so their median.
    mode = np.median(values[case_counts > 0][: 2 * MIN_CASE_COUNT - 1])
    return bool(0 < case_counts[values != mode].sum() < MIN_CASE_COUNT)


def iterate_cells(columns: ColumnSpec, rows: Codes) -> Iterator[tuple[str, Codes]]:
    """Yield each term with categorical or binary variables, and each row's cell in them."""
    for term in columns.terms:
        factors = []
        for label in term.variables:
            vector = columns.variables[label].vector
            if vector.width == 1:
                codes, values = pd.factorize(vector.values.ravel()[rows])
                if vector.is_categorical or len(values) == 2:
                    factors.append(codes)
        if factors:
            yield term.label, cross_codes(factors)


def cross_codes(factors: Sequence[Codes]) -> Codes:
    crossed = np.zeros_like(factors[0])
    for codes in factors:
        crossed = pd.factorize(crossed * (codes.max() + 1) + codes)[0]
    return crossed


def _compute_max_leverage(x: Floats, weights: Floats, case_counts: Floats) -> float:
    """Compute the largest leverage of a single case."""
    factor = compute_r_factor([x], weights)
    if not (is_estimable := find_independent_columns(factor)).any():
        return 0.0
    factor, max_leverage = compute_r_factor([factor[:, is_estimable]]), 0.0
    weights = weights / case_counts.clip(1)
    for start in range(0, len(x), _BLOCK_ROW_COUNT):
        block = slice(start, start + _BLOCK_ROW_COUNT)
        whitened = solve_upper(factor, x[block, is_estimable].T, transposed=True)
        max_leverage = max(max_leverage, (weights[block] * (whitened**2).sum(axis=0)).max())
    return max_leverage


def redact_model(model: Fitted) -> RedactedModel:
    """Omit the values that would disclose rows, including those specific to the model class."""
    weights, column_means, withheld = model.obs.weights, model.matrix.values.mean(axis=0), []
    if _is_nearly_constant(weights, np.ones(len(weights))):
        # The covariance discloses the weighted means, which differ from `column_means` by few rows.
        column_means = np.zeros_like(column_means)
        withheld = ["column_means"] * model.design.intercept
    saved = RedactedModel(model.design.spec, model.parameters.extras, column_means, withheld)
    return model.likelihood.make_prediction_model().redact(model, saved)


def filter_groups(grouping: Grouping, is_saved: Mask) -> Grouping:
    return grouping.take_rows(np.flatnonzero(is_saved[grouping.groups.codes]))


def suppress_complements(
    is_saved: Mask, codes: Codes, is_used: Mask, partitions: Sequence[Codes]
) -> Mask:
    """Withhold further groups until those withheld have MIN_ROW_COUNT rows together.

    Subtracting the saved groups from a total gives the sum of the withheld ones. Totals are known
    for the sample, and for each part of any of `partitions` in which the groups are nested.
    """
    is_saved, counts = is_saved.copy(), np.bincount(codes, is_used)
    for partition in (*partitions, np.zeros_like(codes)):
        parents = np.zeros(len(counts), np.intp)
        parents[codes] = partition
        if (parents[codes] != partition).any():
            continue
        totals = np.bincount(parents, counts * ~is_saved)
        is_exposed = (totals > 0) & (totals < MIN_ROW_COUNT)
        candidates = np.flatnonzero(is_saved & is_exposed[parents])
        candidates = candidates[np.argsort(counts[candidates], kind="stable")]
        is_saved[candidates[np.unique(parents[candidates], return_index=True)[1]]] = False
    return is_saved
