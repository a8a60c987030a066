"""The sandwich covariance of a fit with an absorbed factor, from sparse scores."""

from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
lazy from scipy import sparse

from cmcformula.inference.covariance import compute_clipped_root, expand_dimensions, sum_by_group
from cmcformula.likelihoods.estimate import compute_covariance_root
from cmcformula.likelihoods.interfaces.solver import Solver
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.sandwich import compute_eta_scores
from cmcformula.likelihoods.wald.inference import WaldInference
from cmcformula.numerics.linalg import Floats

_BATCH_ROW_COUNT = 256


class AbsorbedWaldInference(WaldInference):
    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._obs, self._bread = model.obs, model.estimate.sparse_root
        self.absorbed_terms = (model.matrix.term_index,)

    def get_solver_columns(self) -> tuple[Solver, Floats, Codes]:
        matrix = self.model.matrix
        return matrix.solver, matrix.x, matrix.assign[~matrix.is_dummy]

    @cached_property
    def _meat(self) -> sparse.csr_array:
        """The covariance of the scores, in the basis of the columns of `_bread`."""
        obs, rank = self._obs, self.model.matrix.estimate.rank
        if strata := obs.robust.strata:
            factors = strata.corrections[strata.codes]
            meat = self._compute_one_way_meat(obs.blocks, factors)
            if not strata.is_stratified:  # the scores sum to 0
                return meat
            counts = strata.unit_counts[strata.codes]
            return meat - self._compute_one_way_meat(strata.codes, factors / counts)
        terms = (
            sign * self._compute_one_way_meat(codes, self.estimator.compute_correction(rank, codes))
            for sign, codes in expand_dimensions(obs.cluster_codes)
        )
        return reduce(add, terms)

    def _compute_one_way_meat(self, codes: Codes, factors: Floats | float) -> sparse.csr_array:
        """Sum the squared score totals of `codes`, times `factors`, which may vary by row."""
        obs, fit = self._obs, self.model.matrix.estimate
        scores = compute_eta_scores(obs, fit) * np.sqrt(factors)
        totals = obs.sum_by_level(fit.working_weights)
        scaled = scores / np.sqrt(np.where(totals > 0, totals, 1))[obs.level]
        shape = codes.max() + 1, obs.n_levels
        levels = sparse.csr_array((scaled, (codes, obs.level)), shape)[:, totals > 0]
        columns = self.model.matrix.demean_columns() * scores[:, None]
        others = sum_by_group(codes, columns) @ fit.root
        cross = levels.T @ others
        blocks = [[levels.T @ levels, cross], [cross.T, others.T @ others]]
        return sparse.block_array(blocks, format="csr")

    def compute_block(self, mask: Mask | slice = slice(None)) -> Floats:
        bread = self._bread[mask]
        return bread @ (bread @ self._meat).toarray().T

    def _compute_variances(self) -> Floats:
        starts = range(0, self._bread.shape[0], _BATCH_ROW_COUNT)
        batches = (self._bread[start : start + _BATCH_ROW_COUNT] for start in starts)
        variances = np.concatenate([(b @ self._meat).multiply(b).sum(axis=1) for b in batches])
        # A one-way variance is negative only by rounding error; a multi-way one can be negative.
        return variances.clip(0) if self._obs.crossed_clusters is None else variances

    def compute_covariance_root(self) -> Floats:
        if self._obs.crossed_clusters is None:
            return compute_covariance_root(self.compute_block())
        return self._bread @ compute_clipped_root(self._meat.toarray())
