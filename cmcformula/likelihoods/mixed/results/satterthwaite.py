"""Satterthwaite's degrees of freedom for contrasts of a linear mixed model, as in lmerTest.

For a contrast with estimated variance v, df = 2 / Var(ln v). The delta method gives that variance
from the Hessian of the fitted criterion (ML or REML) in theta and ln(sigma^2).
"""

from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from cmcformula.likelihoods.mixed.fitting.linear import LinearMixedFitter
from cmcformula.numerics.linalg import Floats, solve_upper

if TYPE_CHECKING:
    from cmcformula.likelihoods.mixed.results.fitted import MixedFitted

_RELATIVE_STEP, _MIN_STEP = 1e-3, 1e-4


class Satterthwaite(NamedTuple):
    """`roots[i]` holds the coefficients' covariance roots at theta plus and minus step i.

    `covariance` is that of theta, in units of the steps, and of ln(sigma^2).
    """

    roots: Floats
    covariance: Floats

    @classmethod
    def from_model(cls, model: MixedFitted) -> Self:
        fitter = model.likelihood.make_fitter(model.matrix.values[:, model.is_estimable])
        assert isinstance(fitter, LinearMixedFitter)
        theta, rank = model.estimate.solution.theta, model.estimate.rank
        # The fitter scales the weights to a mean of 1.
        variance = model.sigma**2 / model.obs.drop_zero_weights().weights.mean()

        def evaluate_criterion(shift: Floats) -> tuple[float, float, Floats]:
            """Return the criterion, its residual sum of squares term, and a covariance root."""
            factor, logdet = fitter.whiten_columns(theta + shift)
            logdet += model.reml * np.log(factor.diagonal()[:rank] ** 2).sum()
            squares = factor[rank, rank] ** 2 / variance
            return logdet + squares, squares, solve_upper(factor[:rank, :rank], np.eye(rank))

        steps = np.diag(np.maximum(_RELATIVE_STEP * np.abs(theta), _MIN_STEP))
        centre, squares, _ = evaluate_criterion(0 * theta)
        hessian, roots = np.diag(np.r_[0 * theta, squares]), []
        for i, step in enumerate(steps):
            above, below = evaluate_criterion(step), evaluate_criterion(-step)
            hessian[i, i] = above[0] + below[0] - 2 * centre
            hessian[i, -1] = hessian[-1, i] = (below[1] - above[1]) / 2
            roots.append((above[2], below[2]))
        for i, j in combinations(range(len(theta)), 2):
            total = sum(evaluate_criterion(sign * (steps[i] + steps[j]))[0] for sign in (1, -1))
            hessian[i, j] = hessian[j, i] = (total - 2 * centre - hessian[i, i] - hessian[j, j]) / 2
        # At a singular fit, some directions of theta have no curvature and change no variance.
        values, vectors = np.linalg.eigh(hessian)
        is_positive = values > 1e-13 * squares
        vectors = vectors[:, is_positive]
        return cls(np.array(roots), 2 * vectors / values[is_positive] @ vectors.T)

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_df(self, contrasts: Floats) -> Floats:
        """Compute the df of each row of `contrasts`, which weights the estimable coefficients."""
        log_errors = np.log(np.linalg.norm(contrasts @ self.roots, axis=-1))
        gradient = np.vstack([log_errors[:, 0] - log_errors[:, 1], np.ones(len(contrasts))])
        return 2 / (gradient * (self.covariance @ gradient)).sum(axis=0)
