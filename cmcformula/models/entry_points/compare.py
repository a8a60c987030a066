"""The information-criterion table of models that the user fitted."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.criteria import AIC, BIC, HQ, AICc, Criterion, resolve_criterion
from cmcformula.errors import CmcError
from cmcformula.likelihoods.comparability import describe_incomparability
from cmcformula.likelihoods.interfaces.inference import count_fitted_parameters
from cmcformula.models.results.fit import Fit
from cmcformula.models.results.selection_tables import RankingTable
from cmcformula.report.formatting.terms import build_terms_column

_CRITERIA = {
    AICc(): lambda fit: fit.aicc,
    AIC(): lambda fit: fit.aic,
    BIC(): lambda fit: fit.bic,
    HQ(): lambda fit: fit._model.inference.compute_information_criterion(
        2 * np.log(np.log(fit.nobs))
    ),
}


def compare_models(
    models: Mapping[Any, Fit] | Sequence[Fit], criterion: str | Criterion = "aicc"
) -> RankingTable:
    """Rank fitted models by an information criterion, like MuMIn's ``model.sel``.

    The models need not be nested or of one family, but they must have the same rows, response and
    weights, and comparable likelihoods; otherwise it raises CmcError.

    Parameters
    ----------
    models
        A dict from names to fits, or a list of fits, which are then numbered from 1.
    criterion : {"aicc", "aic", "bic", "hq"}

    Returns
    -------
    DataFrame
        Indexed by name, best first: `terms`; `k`, the number of parameters, including any
        dispersion and variances; `loglik`; the criterion, under its name; its difference `delta`
        from the best; `weight`, which is exp(-delta / 2) scaled to sum to 1; `cumulative_weight`.
    """
    resolved = resolve_criterion(criterion)
    if resolved not in _CRITERIA:
        raise CmcError(
            f"criterion must be 'aicc', 'aic', 'bic' or 'hq', not {criterion!r}: the others depend "
            "on a full model and its candidates, so use cmc(...).top(criterion=)"
        )
    fits, label = _validate_models(models), resolved.format_label()
    if resolved != AIC() and len(counts := {fit.nobs for fit in fits.values()}) > 1:
        raise CmcError(
            f"{label} depends on the number of observations, which is {min(counts):,} for one "
            f"model and {max(counts):,} for another, because ordinal and multinomial models count "
            "weights and others count rows; use criterion='aic', or repeat the rows"
        )
    values = np.array([_CRITERIA[resolved](fit) for fit in fits.values()])
    if not np.isfinite(values.min()):
        raise CmcError(
            f"{label} is undefined for these models, which have too few observations for their "
            "parameters; use smaller models, or criterion='aic'"
        )
    columns = {
        "terms": build_terms_column(fit.terms for fit in fits.values()),
        "k": [count_fitted_parameters(fit._model) for fit in fits.values()],
        "loglik": [fit.loglik for fit in fits.values()],
        label.lower(): values,
        "delta": values - values.min(),
        "weight": special.softmax(-values / 2),
    }
    index = pd.Index(list(fits), name="model", tupleize_cols=False)
    table = RankingTable(pd.DataFrame(columns, index).sort_values("delta", kind="stable"))
    table["cumulative_weight"], table.criterion = table["weight"].cumsum(), label
    return table


def _validate_models(models: Any) -> dict[Any, Fit]:
    fits = dict(enumerate(models, 1)) if isinstance(models, list | tuple) else models
    if not (isinstance(fits, Mapping) and fits):
        raise CmcError("models must be a non-empty dict of fits, such as {'null': a, 'full': b}")
    first_name, first = next(iter(fits.items()))
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise CmcError(
                f"model {name!r} is a {type(fit).__name__}, not a Fit; pass the result of glm, lm, "
                "coxph or another fitting function, or a selection's .model"
            )
        if math.isnan(fit.aic):
            raise CmcError(
                f"model {name!r} has no maximized likelihood, and so no AIC, as for quasi "
                "families, survey weights, imputations and Firth's fit; rank such models with "
                "cmc(...).top(), or test nested ones with anova"
            )
        if fit is not first and (reason := describe_incomparability(first._model, fit._model)):
            raise CmcError(f"models {first_name!r} and {name!r} cannot be compared: {reason}")
    return dict(fits)
