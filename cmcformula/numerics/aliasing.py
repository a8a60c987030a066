"""Linear dependencies among columns, and the rows that violate them."""

from collections.abc import Sequence

import numpy as np

from cmcformula.numerics.linalg import (
    Bools,
    Floats,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)

_ROUNDING_TOLERANCE = 1e-9


def compute_linear_relations(factor: Floats, keep: Bools) -> Floats:
    """Return a null vector for each column not in `keep`: itself minus its projection on `keep`."""
    rank = int(keep.sum())
    ordered = compute_r_factor([factor[:, keep], factor[:, ~keep]])
    basis = np.zeros((len(keep), len(keep) - rank))
    basis[keep] = -solve_upper(ordered[:rank, :rank], ordered[:rank, rank:])
    basis[~keep] = np.eye(len(keep) - rank)
    return basis


def find_undetermined_rows(fitted: Floats, weights: Floats, new: Floats) -> Bools:
    """Return a mask of the `new` rows that violate a linear dependency of the `fitted` rows."""
    return find_violating_rows(compute_fitted_relations(fitted, weights), new)


def compute_fitted_relations(x: Floats, weights: Floats) -> Floats:
    """Compute a basis of the null space of the rows of `x` that have positive weight."""
    factor = compute_r_factor([x], (weights > 0).astype(float))
    return compute_null_basis(find_independent_columns(factor), factor)


def find_violating_rows(relations: Floats, x: Floats) -> Bools:
    return np.count_nonzero(np.abs(multiply_with_tolerance(x, relations, 1e-7)) > 0, axis=1) > 0


def compute_null_basis(keep: Bools, factor: Floats) -> Floats:
    basis, norms = compute_linear_relations(factor, keep), np.linalg.norm(factor, axis=0)
    basis[keep[:, None] & (np.abs(basis) * norms[:, None] < _ROUNDING_TOLERANCE * norms[~keep])] = 0
    return basis


def express_columns(factor: Floats, basis: Sequence[int]) -> Floats:
    """Express each column of `factor` as a combination of the independent columns `basis`."""
    is_basic = np.isin(np.arange(factor.shape[1]), basis)
    coding = np.eye(len(is_basic))
    if not is_basic.all():
        coding[:, ~is_basic] = -compute_null_basis(is_basic, factor)
    return coding[list(basis)]


def multiply_with_tolerance(x: Floats, directions: Floats, tolerance: float) -> Floats:
    """Return x @ directions, with zeros for sums below `tolerance` of their terms' magnitudes."""
    products = x @ directions
    products[np.abs(products) < tolerance * (np.abs(x) @ np.abs(directions))] = 0
    return products
