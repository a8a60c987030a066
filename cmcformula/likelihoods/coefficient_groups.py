"""Joint tests, intervals and linear relations of coefficients, for any model class.

No function here builds the indicator columns of an absorbed factor, unless it is separated.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from cmcformula.formula import Design
from cmcformula.inference.wald import solve_covariance
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.fitting import fit_model
from cmcformula.likelihoods.glm.absorption.results import fit_absorbed_model
from cmcformula.likelihoods.glm.absorption.solver import AbsorbedMatrix
from cmcformula.likelihoods.glm.firth.results import FirthInference
from cmcformula.likelihoods.mixed.likelihood import Mixed
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.wald.cluster_checks import ClusterChecks
from cmcformula.likelihoods.wald.inference import WaldInference
from cmcformula.numerics.aliasing import compute_null_basis
from cmcformula.numerics.linalg import Floats, find_independent_columns

# Above this row count, a table defaults to Wald intervals and tests, which need no refits.
MAX_PROFILED_ROWS = 20_000
# A correlation matrix with a smaller eigenvalue is singular within rounding error.
_MIN_EIGENVALUE = 1e-11


def refit_design(model: Fitted, design: Design) -> Fitted:
    """Fit `design`, which has the rows of `model`, with its likelihood and any absorbed factor."""
    likelihood, matrix = model.likelihood, model.matrix
    if isinstance(matrix, AbsorbedMatrix) or design.intercept != model.design.intercept:
        likelihood = bind_design(likelihood, design)
    if isinstance(matrix, AbsorbedMatrix) and design.get_dummy_levels(matrix.solver.term):
        solver = matrix.solver.from_design(likelihood, design, matrix.solver.term)
        refit = fit_absorbed_model(solver, design)
    else:
        refit = fit_model(likelihood, design)
    refit.layout = replace(refit.layout, kept_terms=model.layout.kept_terms)
    return refit


def choose_interval_method(model: Fitted) -> str:
    """Return the default method of `model`, or "wald" where profiling would be too slow.

    Firth's fit is for sparse data, so it is always profiled.
    """
    method, likelihood = model.inference.interval_methods[0], model.likelihood
    is_slow = model.obs.n > MAX_PROFILED_ROWS and not isinstance(model.inference, FirthInference)
    is_slow = is_slow or (isinstance(likelihood, Mixed) and not likelihood.is_linear)
    return "wald" if method == "profile" and is_slow else method


def compute_valid_intervals(model: Fitted, level: float, method: str) -> Floats:
    """Compute the displayed terms' limits; NaN for a factor nested in the clusters."""
    inference = model.inference
    if method == "profile" and isinstance(inference, FirthInference):
        return inference.compute_profile_intervals(level, model.layout.is_term_coefficient)
    if method == "profile":
        return inference.compute_displayed_intervals(level)
    is_invalid = _find_cluster_effects(model)[:, None]
    return np.where(is_invalid, np.nan, inference.compute_intervals(level, method))


def _find_cluster_effects(model: Fitted) -> Mask:
    """Mask the coefficients whose robust errors are invalid, being nested in the clusters."""
    first = (model.imputations or (model,))[0]
    terms = ClusterChecks(first).cluster_effects if first.obs.robust else []
    return np.isin(model.layout.term_indices, terms)


def compute_joint_p_value(
    model: Fitted, mask: Mask, method: str, is_infinite: bool
) -> tuple[float, str]:
    """Test that the estimable coefficients in `mask` are zero. Return the p-value and test name.

    The test agrees with intervals of `method`: a refit for "profile", and otherwise Wald's. A refit
    also replaces a Wald test that is undefined, as when a coefficient `is_infinite`.
    """
    inference: Any = model.inference
    mask, df = mask & model.is_estimable, inference.test_df
    if _find_cluster_effects(model)[mask].any():
        return np.nan, ""
    if model.imputations:
        contrasts = np.eye(model.estimate.rank)[mask[model.is_estimable]]
        return np.nan if is_infinite else inference.test_contrasts(contrasts)[-1], "pooled Wald"
    if isinstance(inference, FirthInference) and method == "profile":
        ratio = inference.compute_ratio(mask[model.is_estimable])
        return float(special.chdtrc(mask.sum(), ratio)), "penalized likelihood ratio"
    is_robust = isinstance(inference, WaldInference)
    uses_refit = method == "profile" and not isinstance(model.matrix, AbsorbedMatrix)
    if not (uses_refit or is_infinite) and np.isfinite(wald := _compute_wald(model, mask)):
        count = int(mask.sum())
        p_value = (
            special.chdtrc(count, wald) if df is None else special.fdtrc(count, df, wald / count)
        )
        return float(p_value), "F" if method == "t" and not is_robust else "Wald"
    if not is_robust and getattr(model.likelihood, "uses_sandwich", False):
        return np.nan, ""
    is_dropped = np.isin(
        np.arange(len(model.matrix.names)), get_columns(model)[mask | ~model.is_estimable]
    )
    test = "Chisq" if df is None else "F"
    table = inference.test_single_terms("deletions", [model.matrix.values[:, ~is_dropped]], test, 2)
    name = "likelihood ratio" if df is None else "F"
    return float([*table.values()][-1][1]), "Wald" if is_robust else name


def _compute_wald(model: Fitted, mask: Mask) -> float:
    """Compute the Wald statistic of `mask`; NaN unless its covariance is positive definite."""
    covariance = model.inference.compute_block(mask[model.is_estimable])
    coef = model.estimate.coef[mask]
    return float(coef @ solve_covariance(covariance, coef, _MIN_EIGENVALUE))


def get_columns(model: Fitted) -> Codes:
    """Return the model matrix column of each coefficient; -1 for a threshold."""
    return np.array([-1 if c.column is None else c.column for c in model.layout.coefficients], int)


def _factor_columns(*models: Fitted) -> tuple[Floats, Codes]:
    """Return the rank-determining factor of the `models`' matrices side by side, and the index of
    each of its columns among theirs. The first model's absorbed factor or strata are eliminated."""
    matrices: list[Any] = [model.matrix for model in models]
    if not isinstance(matrices[0], AbsorbedMatrix):
        x = np.hstack([matrix.values for matrix in matrices])
        return models[0].likelihood.factor(x, False)[:, :-1], np.arange(x.shape[1])
    factor = matrices[0].solver.factor(np.hstack([matrix.x for matrix in matrices]), False)
    return factor[:, :-1], np.flatnonzero(~np.concatenate([m.is_dummy for m in matrices]))


def find_dependent_sets(model: Fitted, is_omitted: Mask) -> list[Codes]:
    """List the linearly dependent sets of the columns that are not `is_omitted`.

    The last column of each set is aliased, and the others' coefficients depend on its omission.
    """
    if model.is_estimable.all():
        return []
    factor, columns = _factor_columns(model)
    factor, columns = factor[:, ~is_omitted[columns]], columns[~is_omitted[columns]]
    null_basis = compute_null_basis(find_independent_columns(factor), factor)
    return [columns[vector != 0] for vector in null_basis.T]


def compute_recoding(model: Fitted, recoded: Fitted) -> Floats:
    """Compute the matrix that maps the coefficients of `model` to the slopes of `recoded`.

    The two must be fits of the same column space. An absorbed factor's rows are zero.
    """
    factor, columns = _factor_columns(recoded, model)
    width = len(recoded.matrix.names)
    is_basic = np.zeros(len(columns), dtype=bool)
    is_basic[columns < width] = find_independent_columns(factor[:, columns < width])
    # The extra last row and column are zeros, for the thresholds' column index of -1.
    relations = np.zeros((width + 1, width + len(model.matrix.names) + 1))
    null_basis = compute_null_basis(is_basic, factor)
    relations[np.ix_(columns[is_basic], columns[~is_basic])] = -null_basis[is_basic]
    new, old = (np.array([c.y_level for c in m.layout.coefficients]) for m in (recoded, model))
    by_column = relations[:, width:][np.ix_(get_columns(recoded), get_columns(model))]
    return by_column * (new[:, None] == old) * model.is_estimable
