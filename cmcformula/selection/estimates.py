"""Batched coefficient estimates of many models, in the full model's coding."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.linalg import Floats, compute_r_factor
from cmcformula.selection.ml_search import MLSearch
from cmcformula.selection.options import SearchOptions
from cmcformula.selection.ranking import RankedModels

_BATCH_ELEMENTS, _MAX_STORED_ELEMENTS = 1 << 21, 1 << 26


class ModelEstimates:
    """One row of estimates for each ranked model, up to the time and memory limits (at least one).

    `coding` maps the full model's columns to the intercept and the search's columns. A coefficient
    that is absent from a model, or aliased in it, is 0. `is_batched` marks the batch-solved models,
    whose covariance is cheap to recompute and is not stored.
    """

    def __init__(
        self,
        selector: MLSearch,
        ranked: RankedModels,
        coding: Floats,
        options: SearchOptions,
        started: float,
    ) -> None:
        self._submodels, self._ranked, self._coding = selector.submodel_fitter, ranked, coding
        self._recoding = self._submodels.build_recoding(coding)
        self._column_units = np.zeros(selector.x.shape[1], dtype=np.intp)
        for unit, columns in enumerate(selector.space.columns):
            self._column_units[list(columns)] = unit
        coef, variance = np.zeros((2, len(ranked), len(self._recoding)))
        is_batched, separated, aliased = flags = np.zeros((3, len(ranked)), dtype=bool)
        self.extras: list[Mapping[str, Any]] = [{}] * len(ranked)
        # The indices and values of the nonzero rows of each unbatched model's covariance root.
        self._roots: dict[int, tuple[Codes, Floats]] = {}
        count = n_stored = 0
        for rows in self._split_batches(np.arange(len(ranked))):
            is_batched[rows], coef[rows], roots = self._solve_batch(rows, self._recoding)
            variance[rows], count = np.einsum("mij,mij->mi", roots, roots), rows[-1] + 1
            for index in rows[~is_batched[rows]].tolist():
                if index and (
                    options.compute_remaining_time(started) == 0 or n_stored > _MAX_STORED_ELEMENTS
                ):
                    count = index
                    break
                coef[index], separated[index], aliased[index] = self._fit_single(selector, index)
                indices, root = self._roots[index]
                variance[index, indices], n_stored = np.vecdot(root, root), n_stored + root.size
            if count <= rows[-1] or options.compute_remaining_time(started) == 0:
                break
        self.coef, self.variance = coef[:count], variance[:count]
        self.is_batched, self.separated, self.aliased = flags[:, :count]
        del self.extras[count:]

    def __len__(self) -> int:
        return len(self.coef)

    def _split_batches(self, rows: Codes) -> Iterator[Codes]:
        n_elements = len(self._recoding) * (int(self._ranked.size.max()) + 2)
        batch_size = max(_BATCH_ELEMENTS // max(n_elements, 1), 1)
        return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))

    def _solve_batch(self, rows: Codes, recoding: Floats) -> tuple[Mask, Floats, Floats]:
        column_mask = self._ranked.units[rows][:, self._column_units]
        return self._submodels.fit_batch(column_mask, self._ranked.size[rows], recoding)

    def _fit_single(self, selector: MLSearch, index: int) -> tuple[Floats, bool, bool]:
        """Fit one model; return its coefficients and its separation and aliasing flags."""
        fitter, units = self._submodels, self._ranked.units[index]
        columns = selector.space.get_columns(units)
        estimate = selector.refit_units(units, self._ranked.loss[index])
        is_estimable = ~np.isnan(estimate.coef)
        coding = self._coding[:, fitter.get_column_indices(columns)]
        recode = fitter.build_recoding(coding)[:, is_estimable]
        indices = np.flatnonzero(recode.any(axis=1))
        root = fitter.compute_covariance_root(columns, estimate)
        self._roots[index] = indices, recode[indices] @ root
        self.extras[index] = fitter.compute_extras(columns, estimate)
        return recode @ estimate.coef[is_estimable], estimate.unbounded, not is_estimable.all()

    def get_covariance_root(self, index: int) -> Floats:
        """Return the covariance root of the model at `index`, which must not be batched."""
        indices, values = self._roots[index]
        root = np.zeros((self.coef.shape[1], values.shape[1]))
        root[indices] = values
        return root

    def compute_pooled_root(self, weights: Floats) -> Floats:
        """Compute a square root of the pooled covariance: the weighted mean of the models'
        covariances plus the weighted covariance of their coefficients."""
        has_weight = weights > 0
        used = ((self.coef != 0) | (self.variance != 0))[has_weight].any(axis=0)
        scales = np.sqrt(weights)[:, None]
        mean = weights[has_weight] @ self.coef[has_weight][:, used]
        deviations = scales * (self.coef[:, used] - mean)
        factor, recoding = compute_r_factor([deviations[has_weight]]), self._recoding[used]
        for rows in self._split_batches(np.flatnonzero(has_weight)):
            roots = self._solve_batch(rows, recoding)[2].mT * scales[rows, None]
            singles = rows[~self.is_batched[rows]]
            unbatched = (self.get_covariance_root(i)[used].T * scales[i] for i in singles)
            factor = compute_r_factor([np.vstack([factor, *roots, *unbatched])])
        root = np.zeros((len(used), len(factor)))
        root[used] = factor.T
        return root
