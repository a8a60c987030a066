"""The results of a conditional logistic fit."""

from typing import Any

import numpy as np
import pandas as pd

from cmcformula.likelihoods.fitted import Components
from cmcformula.likelihoods.survival.likelihood import compute_group_means
from cmcformula.likelihoods.survival.results import (
    ConditionalDiagnostics,
    ConditionalFitted,
    ConditionalFormatter,
    ConditionalInference,
)
from cmcformula.report.plots import survival


class ClogitDiagnostics(ConditionalDiagnostics[ConditionalFitted]):
    caption = (
        "Deviance residuals of the chosen model, and how far each matched set moves its "
        "coefficients. The three most extreme are named."
    )
    _separation_template = (
        "Separation by {terms}: within their sets, some rows are fitted with a case probability "
        "of 0 or 1."
    )

    def _get_block_name(self) -> str:
        return "matched set"

    def plot_diagnostics(self, axes: Any) -> Any:
        model, sets, weights = self.model, self.model.obs.blocks, self.model.obs.weights
        assert model.design.strata is not None
        x = model.likelihood.shift_columns(model.estimable_part[0])
        row_scores = np.nan_to_num(x * self.compute_residuals("martingale")[:, None])
        totals = np.bincount(sets, weights)[:, None]
        scores = compute_group_means(sets, row_scores, weights) * totals
        distances = (scores @ model.estimate.cov * scores).sum(axis=1) / max(model.estimate.rank, 1)
        by_set = pd.Series(distances, model.design.strata.levels)[model.likelihood.has_contrast]
        return survival.plot_matched_sets(self._build_residual_points(), by_set, axes)


class ClogitFormatter(ConditionalFormatter[ConditionalFitted]):
    def _format_uninformative_sets(self) -> list[str]:
        likelihood = self.model.likelihood
        is_used = np.add(*likelihood.counts) > 0
        total, count = is_used.sum(), (is_used & ~likelihood.has_contrast).sum()
        return [
            f"  matched sets= {total}, of which {count} with no contrast (all cases or none)"
        ] * bool(count)


class ClogitFitted(ConditionalFitted):
    components = Components(ConditionalInference, ClogitDiagnostics, ClogitFormatter)
