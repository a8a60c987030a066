"""Conversion of level effects and slopes to the coefficients of the formula's contrasts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy import sparse

from cmcformula.likelihoods.glm.absorption.fitter import AbsorbedEstimate
from cmcformula.likelihoods.glm.absorption.levels import LevelRows
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.linalg import Floats
from cmcformula.numerics.separation import Separation

_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class CodedEstimate(GlmEstimate):
    """An absorbed fit in the formula's coding. `factor` remains that of the absorbed fit.

    `sparse_root` has a column for each level with positive weight and then for each slope.
    """

    sparse_root: sparse.csr_array

    @cached_property
    def root(self) -> Floats:
        return self.sparse_root.toarray()


def recode_estimate(
    fit: AbsorbedEstimate, x: Floats, obs: LevelRows, is_dummy: Mask
) -> CodedEstimate:
    """Recode `fit`. `is_dummy` masks the factor's model matrix columns, and `x` has the others.

    The effects and the coefficients of `x` are not unique. R's solution omits each column that is
    linearly dependent on earlier ones, with the baseline level's dummy ordered last.
    """
    count, known = obs.n_levels, ~np.isnan(fit.effects)
    order = np.empty(len(is_dummy), dtype=np.intp)
    n_baseline = count - int(is_dummy.sum())
    order[is_dummy], order[~is_dummy] = np.arange(n_baseline, count), count + np.arange(x.shape[1])
    directions = obs.factorize(x, obs.weights).null_basis
    null = np.vstack([-obs.compute_level_means(x @ directions, obs.weights), directions])
    squares = np.r_[obs.sum_by_level(obs.weights), np.einsum("i,ij,ij->j", obs.weights, x, x)]
    null, aliased = _reduce_null_basis(null, np.r_[order, np.arange(n_baseline)], np.sqrt(squares))
    defined = np.r_[known, np.ones(x.shape[1], dtype=bool)]
    defined[aliased] = False

    values = np.nan_to_num(np.r_[fit.effects, fit.coef])
    coef = np.where(defined, values - null @ values[aliased], np.nan)[order]
    slopes = np.eye(x.shape[1])[:, ~np.isnan(fit.coef)] @ fit.root
    std_errors = 1 / np.sqrt(np.where(known, obs.sum_by_level(fit.working_weights), 1))
    effect_root = sparse.diags_array(std_errors, format="csr")[:, known]
    root = sparse.block_array([[effect_root, -fit.means @ fit.root], [None, slopes]], format="csr")
    root = (root - sparse.csr_array(null) @ root[aliased])[order[defined[order]]]
    separation = fit.separation
    if separation:
        is_infinite = np.r_[fit.is_infinite, separation.columns]
        is_infinite = (defined & (is_infinite | (np.abs(null) @ is_infinite[aliased] > 0)))[order]
        separation = Separation(separation.rows, np.where(is_infinite, coef, 0), is_infinite)
    attributes = {name: getattr(fit, name) for name in GlmEstimate.__dataclass_fields__}
    attributes.update(coef=coef, separation=separation)
    return CodedEstimate(**attributes, sparse_root=root)


def _reduce_null_basis(null: Floats, order: Codes, norms: Floats) -> tuple[Floats, Codes]:
    """Reduce `null` to echelon form, pivoting from the end of `order`; also return the pivots."""
    norms = np.where(norms > 0, norms, 1)
    null, pivots = null * norms[:, None], np.zeros(null.shape[1], dtype=np.intp)
    for step in range(null.shape[1]):
        remaining = null[:, step:]
        remaining /= np.abs(remaining).max(axis=0)
        remaining[np.abs(remaining) < _ROUNDING_TOLERANCE] = 0
        pivot = pivots[step] = order[np.flatnonzero(remaining[order].any(axis=1))[-1]]
        best = step + int(np.abs(remaining[pivot]).argmax())
        null[:, [step, best]] = null[:, [best, step]]
        relation = null[:, step] / null[pivot, step]
        null -= np.outer(relation, null[pivot])
        null[:, step] = relation
    return null / norms[:, None] * norms[pivots], pivots
