"""A coarse grid search over the random terms' variances, to detect further local maxima.

If a column's between-group and within-group effects differ, the likelihood can have two sharp
maxima: one at a small variance and one at a large variance, with different coefficients. Nearly
collinear effects, such as an intercept and a slope on calendar year, can also cancel, which gives
a maximum at which both variances are very large.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from cmcformula.likelihoods.mixed.random_effects.structure import RandomStructure
from cmcformula.numerics.linalg import Floats, Ints

# Ratios of a random effect's standard deviation to the standard error of a level's mean.
_SMALL_SCALES = np.array([0, 0.3, 0.6, 1, 1.6, 2.5, 4, 6.5])
_LARGE_SCALES = np.array([10, 16, 30, 100, 300, 1e3, 3e3, 1e4, 1e5, 1e6])
# A grid minimum at more than this multiple of a known minimum's scale is distinct from it.
_DISTINCT_RATIO = 4.0


class VarianceScan:
    """Grid lines through `centre`: one per term and, at large variances, per pair and for all.

    `whiten` maps theta to the triangular factor of all columns and the response, and ln|V|.
    """

    def __init__(
        self,
        structure: RandomStructure,
        centre: Floats,
        information: Floats,
        whiten: Callable[[Floats], tuple[Floats, float]],
    ) -> None:
        self._structure, self._information = structure, information
        terms, thetas = range(len(structure.spans)), list[Floats]()
        self._lines: list[tuple[Ints, Floats, slice]] = []  # columns of z, scales, grid indices
        for group in sorted({*combinations(terms, 1), *combinations(terms, 2), tuple(terms)}):
            columns = np.r_[*(structure.spans[term] for term in group)]
            scales = _LARGE_SCALES if len(group) > 1 else np.append(_SMALL_SCALES, _LARGE_SCALES)
            self._lines.append((columns, scales, slice(len(thetas), len(thetas) + len(scales))))
            for scale in scales:
                lam = structure.build_lambda(centre)
                lam[columns] = scale * np.diag(information**-0.5)[columns]
                thetas.append(lam[structure.theta_indices])
        with np.errstate(all="ignore"):
            factors, logdets = zip(*map(whiten, thetas), strict=True)
        self._thetas, self._factors, self._logdets = map(np.array, (thetas, factors, logdets))

    def find_candidate_starts(
        self, columns: Ints, rss_to_loss: Callable[[Floats], Floats], known: Floats
    ) -> Floats:
        """Return theta at each local minimum on the grid that is distinct from `known`.

        `rss_to_loss` maps residual sums of squares to their contribution to -2 loglik.
        """
        rss = np.linalg.qr(self._factors[:, :, [*columns, -1]], mode="raw")[0][:, -1, len(columns)]
        losses, is_candidate = rss_to_loss(rss**2) + self._logdets, np.zeros(len(rss), dtype=bool)
        known_sds = np.linalg.norm(self._structure.build_lambda(known), axis=1)
        distinct_scales = _DISTINCT_RATIO * known_sds * np.sqrt(self._information)
        for effects, scales, points in self._lines:
            is_rising = np.diff(losses[points]) > 0
            is_minimum = np.append(True, ~is_rising) & np.append(is_rising, False)
            is_distinct = scales > max(_LARGE_SCALES[0], distinct_scales[effects].min())
            is_candidate[points] = is_minimum & (is_distinct | (is_minimum.sum() > 1))
        return self._structure.move_off_boundary(self._thetas[is_candidate], self._information)
