"""Detection of the pairs of terms whose correlation exceeds max_correlation."""

from collections.abc import Iterator, Sequence

import numpy as np

from cmcformula.numerics.linalg import Floats, compute_r_factor, find_independent_columns

# A correlation within rounding error of the limit does not exceed it.
_ROUNDING_TOLERANCE = 1e-12
# (margins, columns): the columns are residualised on the intercept and the margins.
type Block = tuple[Sequence[int], Sequence[int]]


def find_correlated_pairs(
    values: Floats, weights: Floats, blocks: Sequence[Block], limit: float
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of `blocks` whose largest canonical correlation exceeds `limit`."""
    factor = compute_r_factor([np.ones(len(values)), values], weights)
    bases = [_build_residual_basis(factor, *block) for block in blocks]
    widths = np.array([basis.shape[1] for basis in bases])
    owners, ends = np.repeat(np.arange(len(bases)), widths), np.cumsum(widths)
    stacked, limit = np.hstack([factor[:, :0], *bases]), limit + _ROUNDING_TOLERANCE
    for first, (basis, end) in enumerate(zip(bases, ends, strict=True)):
        cosines = basis.T @ stacked[:, end:]
        # The sum of the squared canonical correlations bounds the largest, and equals it at rank 1.
        squares = np.bincount(owners[end:], (cosines**2).sum(axis=0), len(bases))
        for second in np.flatnonzero(squares > limit**2).tolist():
            is_rank_one = min(widths[first], widths[second]) == 1
            if is_rank_one or np.linalg.norm(basis.T @ bases[second], 2) > limit:
                yield first, second


def _build_residual_basis(factor: Floats, margins: Sequence[int], block: Sequence[int]) -> Floats:
    """Return an orthonormal basis of `block` residualised on the intercept and `margins`."""
    columns = factor[:, [0, *(column + 1 for column in (*margins, *block))]]
    independent = find_independent_columns(columns)
    return np.linalg.qr(columns[:, independent])[0][:, independent[: 1 + len(margins)].sum() :]
