"""Wald statistics of dropped coefficients, and their form as a least-squares problem.

For the full model's estimate b and covariance V, a submodel has W = min (b - beta)' V^-1 (b - beta)
over its parameter space. Coefficients that are in every model are unconstrained, so W depends only
on the block of V for the others. That block can be nonsingular when V is singular, as with a kept
factor nested in the clusters. If A'A is the inverse of the block, W is the residual sum of squares
of A b on the submodel's columns of A.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmcformula.inference.covariance import Sandwich
from cmcformula.numerics.aliasing import express_columns
from cmcformula.numerics.linalg import Bools, Floats, compute_r_factor, find_independent_columns


def compute_wald_statistic(coef: Floats, covariance: Sandwich) -> float:
    """Return W for the trailing coefficients `coef`, or NaN if their covariance is singular."""
    whitened = covariance.compute_whitener(len(coef))
    return np.nan if whitened is None else float(np.sum((whitened[0] @ coef) ** 2))


def solve_covariance(covariance: Floats, coef: Floats, min_eigenvalue: float) -> Floats:
    """Return covariance^-1 coef; NaN unless the correlation matrix's eigenvalues all exceed
    `min_eigenvalue`."""
    if np.isfinite(covariance).all() and (covariance.diagonal() > 0).all():
        errors = np.sqrt(covariance.diagonal())
        values, vectors = np.linalg.eigh(covariance / np.outer(errors, errors))
        if values[0] > min_eigenvalue:
            return vectors @ (coef / errors @ vectors / values) / errors
    return np.full_like(coef, np.nan)


@dataclass(frozen=True)
class ColumnOrdering:
    """A permutation `order` of the columns of an R factor, with the `n_kept` forced ones first.

    `is_estimable` marks the permuted columns that are not aliased with earlier ones.
    """

    order: list[int]
    n_kept: int
    factor: Floats
    is_estimable: Bools

    @classmethod
    def from_factor(cls, factor: Floats, kept: Sequence[int]) -> ColumnOrdering:
        order = list(dict.fromkeys([*kept, *range(factor.shape[1])]))
        return cls(order, len(kept), factor[:, order], find_independent_columns(factor[:, order]))

    @property
    def basis(self) -> list[int]:
        return np.compress(self.is_estimable, self.order).astype(int).tolist()

    @property
    def n_tested(self) -> int:
        """The number of trailing columns of `basis` that a submodel can drop."""
        return int(self.is_estimable[self.n_kept :].sum())

    def build_coding(self) -> Floats:
        """Express each permuted column as a combination of the columns of `basis`."""
        return express_columns(self.factor, np.flatnonzero(self.is_estimable).tolist())

    def build_least_squares_factor(self, whitener: Floats, norm: float, coef: Floats) -> Floats:
        """Build [A, A b] for the tested `coef`, with the linear dependencies of `factor`.

        `whitener` and `norm` are the result of `Sandwich.compute_whitener`.
        """
        is_estimable, width, coding = self.is_estimable, len(self.order), self.build_coding()
        rank, kept_rank = len(coding), len(coding) - self.n_tested
        # `kept_rows` changes no residual, and preserves the aliasing decisions of `self.factor`.
        kept_rows = compute_r_factor([self.factor[:, is_estimable]])[:kept_rank] @ coding / norm
        factor = np.zeros((rank + 1, width + 1))
        factor[:rank, self.order] = np.vstack([kept_rows, whitener @ coding[kept_rank:]])
        factor[kept_rank:rank, -1] = whitener @ coef
        return factor


class GroupedWaldStatistic:
    """W as a function of a submodel's columns, if each column has several coefficients.

    `whitener` and `coef` are for the tested coefficients of `ordering`, in order of column.
    """

    def __init__(
        self, ordering: ColumnOrdering, whitener: Floats, coef: Floats, intercept: bool
    ) -> None:
        self._ordering, self._response = ordering, whitener @ coef
        self._indices = np.argsort(ordering.order)[int(intercept) :]
        by_column = whitener.reshape(len(coef), ordering.n_tested, -1)
        self._blocks = np.einsum(
            "icl,cj->ijl", by_column, ordering.build_coding()[-ordering.n_tested :]
        )

    def __call__(self, columns: Sequence[int]) -> tuple[float, bool]:
        """Return W, and True for convergence, as `NestedObjective.fit` does."""
        ordering, indices = self._ordering, np.sort(self._indices[list(columns)])
        indices = indices[indices >= ordering.n_kept]
        if not ordering.is_estimable.all():
            factor = ordering.factor[:, np.r_[: ordering.n_kept, indices]]
            indices = indices[find_independent_columns(factor)[ordering.n_kept :]]
        x = self._blocks[:, indices].reshape(len(self._response), -1)
        residual = compute_r_factor([x, self._response])[x.shape[1] :, -1]
        return float(residual @ residual), True
