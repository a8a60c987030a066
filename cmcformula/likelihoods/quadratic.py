"""The quadratic approximation of a selection's loss, on which adjusted intervals are based.

A class with derivatives is expanded at the chosen model's estimate, so separation in the full model
has no effect. Any other class is expanded at the full model's estimate.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from cmcformula.errors import CmcError
from cmcformula.inference.projections import compute_pseudoinverse
from cmcformula.likelihoods.categorical.likelihood import Categorical
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.absorption.solver import AbsorbedMatrix, AbsorbingSolver
from cmcformula.likelihoods.glm.selection_loss import GlmLoss
from cmcformula.likelihoods.infinite_coefficients import find_infinite_coefficients
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.sandwich import take_tested
from cmcformula.likelihoods.survival.likelihood import Conditional
from cmcformula.likelihoods.wald.selection_loss import WaldLoss
from cmcformula.numerics.aliasing import express_columns
from cmcformula.numerics.linalg import (
    ALIAS_TOLERANCE,
    Floats,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)

# A robust correlation's sampling variance, times the number of independent units: the kurtosis of a
# normal error.
CORRELATION_VARIANCE = 3
_NO_COVARIANCE = "the full model has no finite covariance"


@dataclass(frozen=True)
class LossQuadratic:
    """The loss is about ``|response - factor @ coef|^2`` plus a constant, for the coefficients of
    the search's `columns` (negative for an intercept or threshold).

    The chosen model's coefficients are `loadings` times some parameters, plus an independent level
    effect where `has_level_effect`. By the full model, the parameters have the covariance
    ``root @ root.T``, and the covariance `cross_covariance` with `response`. If
    `is_projection`, that is in the chosen model's span, whose loss is then independent of them.
    `is_infinite` marks the search's coefficients that diverge in the chosen model.
    """

    factor: Floats
    response: Floats
    columns: Codes
    loadings: Floats
    has_level_effect: Mask
    root: Floats
    cross_covariance: Floats
    is_projection: bool
    is_infinite: Mask
    #: The small-sample factor of the standard errors from `root`.
    error_inflation: float


class _Expansion(NamedTuple):
    """A quadratic in the coefficients of some independent columns.

    A submodel's estimate is the projection of the full model's in the metric of `information`.
    ``information @ estimate`` and `response` have the errors `noise` and `response_noise` times one
    standard normal vector.
    """

    factor: Floats
    response: Floats
    information: Floats
    noise: Floats
    response_noise: Floats


def approximate_loss(
    loss: SelectionLoss, fitter: SubmodelFitter, scale: LossScale, model: Fitted, chosen: list[int]
) -> LossQuadratic:
    """Approximate `loss`, which is bound to its constraints, near the `model` of the search's
    columns `chosen`. Raises CmcError if there is no approximation."""
    design, start = fitter.factor[:, :-1], int(fitter.intercept)
    x, estimate, loadings, has_level_effect = _split_level_effects(model)
    is_estimable, reported = ~np.isnan(estimate.coef), _express_reported_columns(fitter, chosen, x)
    if isinstance(loss, WaldLoss):
        basis, expansion = _expand_wald_loss(loss, fitter)
    else:
        basis, expansion = np.flatnonzero(find_independent_columns(design)).tolist(), None
    coding = express_columns(design, basis)
    recoding = fitter.build_recoding(coding @ reported)[:, is_estimable]
    if expansion is None:
        columns, coef = [index - start for index in basis[start:]], estimate.coef[is_estimable]
        factor, response = _expand_likelihood(fitter, columns, recoding @ coef, estimate)
        noise = np.sqrt(scale.dispersion) * np.eye(len(factor))
        expansion = _Expansion(factor, response, factor, noise, noise)
    if not all(np.isfinite(part).all() for part in (*expansion, recoding)):
        raise CmcError(_NO_COVARIANCE)
    root = compute_pseudoinverse(expansion.information @ recoding) @ expansion.noise
    layout = fitter.likelihood.coefficients([""] * design.shape[1], fitter.intercept)
    indices = np.array([-1 if c.column is None else c.column - start for c in layout], np.intp)
    is_diverging = loadings[find_infinite_coefficients(model) & ~has_level_effect] > 0.5
    sources = fitter.build_recoding(reported)[:, is_estimable][:, is_diverging.any(axis=0)]
    factor = expansion.factor @ fitter.build_recoding(coding)
    response_noise, is_projection, inflation = expansion.response_noise, True, 1.0
    if isinstance(loss, WaldLoss):
        sample_size = np.fmin(loss.penalty_nobs, model.inference.test_df or np.inf)
        span = factor[:, (indices < 0) | np.isin(indices, chosen)]
        response_noise, is_projection = _shrink_correlation(response_noise, span, root, sample_size)
        inflation = np.sqrt(scale.dispersion)
    return LossQuadratic(
        factor, expansion.response, indices, loadings, has_level_effect, root,
        response_noise @ root.T, is_projection, sources.any(axis=1), inflation,
    )  # fmt: skip


def _shrink_correlation(
    noise: Floats, span: Floats, root: Floats, sample_size: float
) -> tuple[Floats, bool]:
    """Shrink the part of the response's `noise` outside the chosen model's `span` by its sampling
    error; also return whether none is left.

    A refit is not efficient under a Wald loss, so it can be correlated with the dropped
    coefficients. A spurious estimate of that correlation would only lengthen the intervals.
    """
    inside = span @ (compute_pseudoinverse(span) @ noise)
    directions = np.linalg.qr(root.T).Q
    n_pairs = directions.shape[1] * (len(span) - round(np.sum(inside**2)))
    observed = np.sum(((noise - inside) @ directions) ** 2)
    expected = CORRELATION_VARIANCE * n_pairs / sample_size
    weight = 1 - expected / observed if n_pairs > 0 and observed > expected else 0
    return inside + weight * (noise - inside), not weight


def _express_reported_columns(fitter: SubmodelFitter, chosen: list[int], x: Floats) -> Floats:
    """Return each column of `x`, in a formula's coding, as a combination of the intercept and the
    search's columns `chosen`. The result has a row for each column of the full model."""
    start, indices = int(fitter.intercept), np.array(fitter.get_column_indices(chosen), np.intp)
    indices = indices[find_independent_columns(fitter.factor[:, indices])]
    both, rank = np.hstack([fitter.x[:, indices[start:] - start], x[:, start:]]), len(indices)
    factor = fitter.solver.factor(both, fitter.intercept)[:rank, :-1]
    solution = solve_upper(factor[:, :rank], np.hstack([factor[:, :start], factor[:, rank:]]))
    contributions = np.abs(solution) * np.linalg.norm(factor[:, :rank], axis=0)[:, None]
    is_nonzero = ~(contributions <= ALIAS_TOLERANCE * contributions.sum(axis=0))
    coding = np.zeros((fitter.x.shape[1] + start, x.shape[1]))
    coding[indices] = solution * is_nonzero
    return coding


def _split_level_effects(model: Fitted) -> tuple[Floats, Any, Floats, Mask]:
    """Return the columns that the solver fits and their estimate, the loadings of the model's
    coefficients on its estimable entries, and the mask of those that include an absorbed effect."""
    matrix, is_estimable = model.matrix, model.is_estimable
    if not isinstance(matrix, AbsorbedMatrix):
        loadings = np.eye(len(is_estimable))[:, is_estimable]
        return matrix.values, model.estimate, loadings, np.zeros_like(is_estimable)
    root, count = model.estimate.sparse_root, len(matrix.estimate.factor)
    n_levels, loadings = root.shape[1] - count, np.zeros((len(is_estimable), count))
    loadings[is_estimable] = root[:, n_levels:] @ matrix.estimate.factor
    has_level_effect = is_estimable.copy()
    has_level_effect[is_estimable] = abs(root[:, :n_levels]).sum(axis=1) > 0
    return matrix.x, matrix.estimate, loadings, has_level_effect


@np.errstate(all="ignore")
def _expand_likelihood(
    fitter: SubmodelFitter, columns: list[int], coef: Floats, estimate: Any
) -> tuple[Floats, Floats]:
    """Return the factor and response for `columns`, on which the chosen `estimate` is `coef`."""
    loss, likelihood, start = fitter.selection_loss, fitter.likelihood, int(fitter.intercept)
    if isinstance(loss, GlmLoss):
        if loss.traits.is_wald:
            return fitter.factor[:, fitter.get_column_indices(columns)], fitter.factor[:, -1]
        obs, weights, x = likelihood.obs, estimate.working_weights, fitter.build_matrix(columns)
        residuals = estimate.family.compute_working_values(obs, estimate.eta, estimate.mu)[0]
        response = np.where(weights > 0, estimate.eta - obs.offset + residuals, 0)
        if isinstance(fitter.solver, AbsorbingSolver):
            within = obs.factorize(x[:, start:], weights, response).factor
            factor = block_diag(np.eye(start), within)
        else:
            factor = compute_r_factor([x, response], weights)
        return factor[:, :-1], factor[:, -1]
    if isinstance(likelihood, Conditional):
        cox = likelihood.evaluate_objective(fitter.x[:, columns], coef)
        factor = compute_r_factor([cox.differences], cox.workspace.curvature)
        gradient = cox.point.gradient
    elif isinstance(likelihood, Categorical):
        objective, origin, source = likelihood.build_problem(fitter.build_matrix(columns))
        parameters = np.zeros(objective.n_parameters)
        parameters[source] = coef - origin
        factor, gradient = (part[..., source] for part in objective.compute_derivatives(parameters))
    else:
        full = fitter.fit(columns)
        root = fitter.compute_covariance_root(columns, full)
        if not np.isfinite(root).all() or np.isnan(full.coef).any():
            raise CmcError(_NO_COVARIANCE)
        factor = compute_pseudoinverse(root.T).T
        return factor, factor @ full.coef
    return factor, factor @ coef - gradient @ compute_pseudoinverse(factor)


def _expand_wald_loss(loss: WaldLoss, fitter: SubmodelFitter) -> tuple[list[int], _Expansion]:
    """Return the basis of the full model's estimate, and the exact quadratic in it."""
    ordering, coef, sandwich = loss._estimate_ordered(fitter)
    tested, block = take_tested(fitter.likelihood, ordering, np.arange(len(coef)), sandwich)
    is_estimable, count = ~np.isnan(coef), len(tested)
    factor = np.zeros((count, len(coef)))
    whitener = block.compute_whitener(count)
    assert whitener is not None  # the search has used it
    factor[:, tested] = whitener[0]
    information = np.zeros((is_estimable.sum(), len(coef)))
    information[:, is_estimable] = compute_pseudoinverse(sandwich.bread.T).T
    is_summed = block.uses_one_way_sum(count)
    root = sandwich.bread @ sandwich.meat.T if is_summed else sandwich.root
    noise, response_noise = (part[:, is_estimable] @ root for part in (information, factor))
    response = factor @ np.nan_to_num(coef)
    return ordering.basis, _Expansion(factor, response, information, noise, response_noise)
