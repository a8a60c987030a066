"""Grambsch and Therneau's test of proportional hazards.

As in R's ``cox.zph``, it is the score test for adding each column times g(t).
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from cmcformula.errors import CmcError
from cmcformula.inference.assumptions import AssumptionTest
from cmcformula.likelihoods.rows import Mask
from cmcformula.likelihoods.score_tests import run_score_test
from cmcformula.likelihoods.survival.results import compute_chi_squared, remove_significance_codes
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.numerics.linalg import Floats
from cmcformula.report.document import Summary
from cmcformula.report.formatting.anova_table import AnovaTable
from cmcformula.report.formatting.numbers import format_coefficient_table

if TYPE_CHECKING:
    from cmcformula.likelihoods.survival.cox.likelihood import Cox
    from cmcformula.likelihoods.survival.cox.results import CoxFitted

TRANSFORMS = ("km", "rank", "identity", "log")
_ADVICE = (
    "The effect of {terms} changes with time, so a hazard ratio is an average over the follow-up; "
    "put a factor in strata(), or split the follow-up into (start, stop) rows with an effect for "
    "each period. cox_zph() tests each term."
)


class ProportionalityTable(AnovaTable):
    """A DataFrame with the columns chisq, df and p, which prints as R's ``cox.zph`` does."""

    def summary(self) -> Summary:
        columns = list(self[["chisq", "df", "p"]].to_numpy(dtype=float).T)
        table = format_coefficient_table(list(self), map(str, self.index), columns, "nnp", digits=3)
        return Summary([remove_significance_codes(table)])


def transform_times(obs: EventRows, transform: str) -> Floats:
    """Return g(t) at each risk set's time."""
    y, times = obs.y[obs.weights > 0], obs.risk_sets.time
    if transform == "identity":
        return times
    if transform == "log":
        if times.min() <= 0:
            raise CmcError("transform='log' needs event times above 0; use 'km' or 'rank'")
        return np.log(times)
    stops = np.sort(y[:, -2])
    if transform == "rank":
        return (np.searchsorted(stops, times) + np.searchsorted(stops, times, "right") + 1) / 2
    # 1 minus the left-continuous, unweighted Kaplan-Meier curve of all rows.
    distinct, events = np.unique(y[y[:, -1] > 0, -2], return_counts=True)
    entered = np.searchsorted(np.sort(y[:, 0]), distinct) if y.shape[1] == 3 else len(y)
    surviving = np.cumprod(1 - events / (entered - np.searchsorted(stops, distinct)))
    return 1 - np.r_[1, surviving][np.searchsorted(distinct, times)]


def _build_score_system(
    cox: Cox, x: Floats, coef: Floats, transform: str
) -> tuple[Floats, Floats, Floats]:
    """Return the centred g(t), and the score and information of the columns x and x g(t)."""
    objective, sets = cox.evaluate_objective(x, coef), cox.obs.risk_sets
    g = transform_times(cox.obs, transform)
    g = g - np.average(g, weights=sets.event_counts)
    event_weights = cox.obs.weights[sets.event_rows] * g[sets.event_sets]
    score = event_weights @ cox.compute_schoenfeld_residuals(x, objective)
    base, cross, interaction = (
        objective.compute_information(cox.graph.root_weight * g[cox.root_sets] ** power)
        for power in range(3)
    )
    return g, np.r_[0 * score, score], np.block([[base, cross], [cross, interaction]])


def run_proportional_hazards_test(model: CoxFitted) -> AssumptionTest:
    """Compute the GLOBAL row of ``cox_zph()``, but with a sandwich if the model's errors are."""
    cox, row_scores = model.likelihood, None
    g, score, information = _build_score_system(cox, *model.estimable_part, "km")
    if model.obs.robust or cox.uses_sandwich:
        parts = (cox.compute_scores(model.matrix.values, model.estimate, w) for w in (None, g))
        row_scores = np.hstack(list(parts))
    terms = model.layout.term_indices[model.is_estimable]
    return run_score_test(
        model, "proportional hazards", score, information, terms, row_scores, _ADVICE
    )


def compute_zph_table(
    cox: Cox, x: Floats, coef: Floats, groups: Mapping[str, Mask], transform: str
) -> ProportionalityTable:
    """Test each of the `groups` of columns of `x`, at the estimates `coef`."""
    _, score, information = _build_score_system(cox, x, coef, transform)
    all_columns = np.ones(len(coef), dtype=bool)
    tested = (np.r_[all_columns, group] for group in groups.values())
    chisq = [compute_chi_squared(score[mask], information[np.ix_(mask, mask)]) for mask in tested]
    df = [int(group.sum()) for group in groups.values()]
    table = {"chisq": chisq, "df": df, "p": special.chdtrc(df, chisq)}
    return ProportionalityTable(table, index=list(groups))
