"""Cluster-robust covariances, in one dimension or several.

`clusters` has an array of codes for each dimension. The multi-way covariance is Cameron, Gelbach
and Miller's, as in ``sandwich::vcovCL``: an inclusion-exclusion sum of the one-way covariances of
the dimensions and their intersections. It need not be positive semidefinite.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from cmcformula.numerics.linalg import Floats, Ints, compute_r_factor, solve_upper

# A ratio of robust to ordinary standard error below this fraction of the largest such ratio is
# zero to within the fit's convergence tolerance.
_SINGULAR_TOLERANCE = 1e-5


class Sandwich(NamedTuple):
    """A one-way covariance is ``bread @ meat.T @ meat @ bread.T``.

    `bread` is a root of the inverse information, so that ordinary errors would make `meat` a
    multiple of an orthogonal matrix however the columns are scaled or correlated. A multi-way
    covariance is ``bread @ multiway_meat @ bread.T``, and `meat` then gives the sum of the one-way
    covariances, which is conservative and positive semidefinite: it stacks the `dimension_meats`.

    Any other covariance L L' is ``Sandwich(L, identity)``.
    """

    bread: Floats
    meat: Floats
    multiway_meat: Floats | None = None
    dimension_meats: Sequence[Floats] = ()

    @property
    def covariance(self) -> Floats:
        if self.multiway_meat is None:
            return (root := self.root) @ root.T
        return self.bread @ self.multiway_meat @ self.bread.T

    @property
    def root(self) -> Floats:
        """A root of the `covariance`, with any negative eigenvalues of its meat set to 0."""
        if self.multiway_meat is None or not np.isfinite(self.multiway_meat).all():
            return self.bread @ self.meat.T
        return self.bread @ compute_clipped_root(self.multiway_meat)

    @property
    def _singular_threshold(self) -> float:
        return _SINGULAR_TOLERANCE * np.linalg.norm(self.meat, axis=0).max()

    def uses_one_way_sum(self, count: int) -> bool:
        """Return whether the last `count` coefficients have a multi-way covariance that is not
        positive definite, which `compute_whitener` replaces."""
        if self.multiway_meat is None or not count:
            return False
        basis = np.linalg.qr(self.bread[-count:].T).Q
        min_eigenvalue = np.linalg.eigvalsh(basis.T @ self.multiway_meat @ basis)[0]
        return not min_eigenvalue > self._singular_threshold**2

    def compute_whitener(self, count: int) -> tuple[Floats, float] | None:
        """Return A, where A'A is the inverse covariance of the last `count` coefficients, and the
        norm of their meat; or None if that is singular in any dimension. A multi-way block that
        is not positive definite is replaced by the sum of the one-way blocks."""
        if not count:
            return np.zeros((0, 0)), 1.0
        basis, triangle = np.linalg.qr(self.bread[-count:].T)
        meat = compute_r_factor([self.meat @ basis])
        if len(meat) < count or not np.isfinite(meat).all():
            return None
        threshold = self._singular_threshold
        if self.multiway_meat is not None:
            ranks = (np.linalg.matrix_rank(m @ basis, threshold) for m in self.dimension_meats)
            if min(ranks) < count:
                return None
            if not self.uses_one_way_sum(count):
                meat = np.linalg.cholesky(basis.T @ self.multiway_meat @ basis, upper=True)
        singular_values = np.linalg.svdvals(meat)
        if not singular_values[-1] > threshold:
            return None
        inverse = solve_upper(triangle, np.eye(count), transposed=True)
        return solve_upper(meat, inverse, transposed=True), float(singular_values[0])


def compute_sandwich_covariance(
    scores: Floats,
    bread: Floats,
    clusters: Sequence[Ints],
    scale_totals: Callable[[Floats, Ints], Floats],
) -> Sandwich:
    """Return the covariance for the row `scores`. `scale_totals` maps the score totals and codes
    of a one-way covariance to a root of its meat, with the small-sample factor."""
    signs, roots = [], []
    for sign, codes in expand_dimensions(clusters):
        signs.append(sign)
        roots.append(compute_r_factor([scale_totals(sum_by_group(codes, scores) @ bread, codes)]))
    if len(clusters) == 1:
        return Sandwich(bread, roots[0])
    multiway_meat = np.sum([s * r.T @ r for s, r in zip(signs, roots, strict=True)], axis=0)
    dimension_meats = roots[: len(clusters)]
    return Sandwich(bread, np.vstack(dimension_meats), multiway_meat, dimension_meats)


def sum_by_group(codes: Ints, values: Floats) -> Floats:
    """Return the sum of the rows of `values` for each code."""
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ values


def compute_clipped_root(meat: Floats) -> Floats:
    """Return a root of the positive semidefinite matrix that is nearest to the symmetric `meat`."""
    values, vectors = np.linalg.eigh(meat)
    return vectors * np.sqrt(np.maximum(values, 0))


def expand_dimensions(clusters: Sequence[Ints]) -> Iterator[tuple[int, Ints]]:
    """Yield the sign and codes of each inclusion-exclusion term, single dimensions first."""
    for size in range(1, len(clusters) + 1):
        for subset in combinations(clusters, size):
            yield (1 if size % 2 else -1), reduce(_intersect_codes, subset)


def drop_nested_dimensions(clusters: Sequence[Ints], weights: Floats) -> list[Ints]:
    """Return the dimensions that are not nested in another, by increasing cluster count.

    A nested dimension's terms cancel in the inclusion-exclusion sum.
    """
    outer: list[Ints] = []
    for codes in sorted(clusters, key=lambda codes: count_clusters(codes, weights)):
        cell_counts = (count_clusters(_intersect_codes(codes, other), weights) for other in outer)
        if count_clusters(codes, weights) not in cell_counts:
            outer.append(codes)
    return outer


def count_clusters(codes: Ints, weights: Floats) -> int:
    """Return the number of clusters that have positive weight."""
    return int(np.count_nonzero(np.bincount(codes, weights)))


def _intersect_codes(first: Ints, second: Ints) -> Ints:
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
