"""Orthonormal polynomials, for poly() and for the contrasts of ordered factors.

Monomials and the three-term recurrence both lose all precision at high degrees, and by degree 6 if
the data have an outlier. The Newton basis (x - r1)(x - r2)... does not, and is well conditioned if
each root is the value that maximizes the magnitude of the previous product (Leja ordering).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from cmcformula.numerics.linalg import Floats, compute_r_factor


@dataclass(frozen=True, eq=False)
class OrthogonalPolynomials:
    """The polynomials of degree >= 1 that are orthonormal on a set of values."""

    roots: Sequence[float]
    scales: Sequence[float]
    factor: Floats

    @classmethod
    def from_values(cls, values: Floats, degree: int) -> OrthogonalPolynomials:
        products, roots, scales = np.ones((degree + 1, len(values))), [], []
        for j in range(degree):
            roots.append(values[np.abs(products[j]).argmax()])
            product = products[j] * (values - roots[j])
            scales.append(np.abs(product).max())
            products[j + 1] = product / scales[j]
        factor = compute_r_factor([products.T])
        return cls(roots, scales, factor * np.copysign(1, factor.diagonal())[:, None])

    def rebase_on_gauss_nodes(self) -> OrthogonalPolynomials:
        """Reparameterize the polynomials so that they depend only on the moments of the values.

        `from_values` uses data values as roots. The zeros of the highest polynomial replace them.
        """
        degree, origin = len(self.roots), self.roots[0]
        # Multiplication by (x - origin): `shift` in the Newton basis, `jacobi` in the orthonormal.
        shift = np.eye(degree + 1, degree) * np.subtract(self.roots, origin)
        shift += np.eye(degree + 1, degree, -1) * self.scales
        jacobi = solve_triangular(self.factor[:-1, :-1], (self.factor @ shift).T, trans="T").T
        nodes = origin + np.linalg.eigvalsh(jacobi[:-1])
        factor, roots, scales = np.zeros_like(self.factor), [], []
        factor[0, 0], distances = self.factor[0, 0], np.abs(nodes - nodes.mean()) + 1
        for j in range(degree):
            roots.append(nodes[distances.argmax()])
            distances = distances / distances.max() * np.abs(nodes - roots[j])
            product = jacobi @ factor[:-1, j] - (roots[j] - origin) * factor[:, j]
            scales.append(float(np.linalg.norm(product)) / factor[0, 0])
            factor[: j + 2, j + 1] = product[: j + 2] / scales[j]
        return OrthogonalPolynomials(roots, scales, factor)

    def evaluate_basis(self, x: Floats) -> Floats:
        """Evaluate the polynomials at `x`, with one column per degree."""
        products = np.ones((len(self.factor), len(x)))
        for j, (root, scale) in enumerate(zip(self.roots, self.scales, strict=True)):
            products[j + 1] = products[j] * (x - root) / scale
        return solve_triangular(self.factor, products, trans="T", check_finite=False)[1:].T
