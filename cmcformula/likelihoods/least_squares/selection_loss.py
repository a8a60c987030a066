"""Selection by least squares, which needs only the R factor of the data."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.selection_loss import GlmLoss, GlmSubmodelFitter
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import LossTraits
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.linalg import Floats
from cmcformula.search import LeastSquaresObjective


class _FactorSubmodelFitter(GlmSubmodelFitter):
    """Fits the rows of the R factor instead of the data's, unless a term is absorbed."""

    def fit(self, columns: Sequence[int], loss: float | None = None) -> GlmEstimate:
        if loss is None or self._is_absorbed:
            return super().fit(columns)
        factor, ones = self.factor, np.ones(len(self.factor))
        rows = Observations(factor[:, -1], ones, 0 * ones, ones)
        fit = fit_glm(factor[:, self.get_column_indices(columns)], rows, self.likelihood.family)
        residual_df = self.likelihood.obs.n - fit.rank
        return replace(fit, dispersion=fit.deviance / residual_df if residual_df > 0 else np.nan)

    def fit_batch(self, models: Mask, sizes: Codes, coding: Floats) -> tuple[Mask, Floats, Floats]:
        """Fit the models of full rank, with one stacked QR decomposition for each size."""
        if self._is_absorbed:
            return super().fit_batch(models, sizes, coding)
        factor, n, ranks = self.factor, self.likelihood.obs.n, sizes + self.intercept
        models = np.pad(models, ((0, 0), (int(self.intercept), 1)), constant_values=True)
        is_solved = (models.sum(axis=1) == ranks + 1) & (ranks < min(n, len(factor)))
        coef = np.zeros((len(models), len(coding)))
        roots = np.zeros((*coef.shape, ranks[is_solved].max(initial=0)))
        for rank in np.unique(ranks[is_solved]).tolist():
            rows = np.flatnonzero(is_solved & (ranks == rank))
            indices = np.nonzero(models[rows])[1].reshape(len(rows), rank + 1)
            r = np.linalg.qr(factor.T[indices].mT, mode="r")
            root = coding.T[indices[:, :rank]].mT @ np.linalg.inv(r[:, :rank, :rank])
            coef[rows] = np.matvec(root, r[:, :rank, rank])
            roots[rows, :, :rank] = root * (r[:, rank, rank, None, None] / (n - rank) ** 0.5)
        return is_solved, coef, roots

    def may_need_warnings(self, rank: int, get_scale: Callable[[], LossScale]) -> bool:
        if self._is_absorbed or rank < self.intercept + self.x.shape[1]:
            return True
        return get_scale().is_perfect_fit or bool(get_scale().region_unavailable_reason)


class LeastSquaresLoss(GlmLoss):
    """The weighted residual sum of squares."""

    fitter_class = _FactorSubmodelFitter

    @property
    def traits(self) -> LossTraits:
        return super().traits._replace(is_wald=True, is_rss=not self.likelihood.family.quasi)

    def build_objective(self, fitter: SubmodelFitter) -> LeastSquaresObjective:
        return LeastSquaresObjective(fitter.factor, fitter.intercept, self.likelihood.obs.n)
