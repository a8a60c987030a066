"""Fit one Cox or conditional logistic model."""

from typing import Any

from cmcformula.aliases import FIT_RULES, accept_aliases
from cmcformula.likelihoods.binding import ROBUST_FEATURES
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.survival.clogit.likelihood import Clogit
from cmcformula.likelihoods.survival.cox.likelihood import Cox
from cmcformula.models.entry_points.arguments import DESIGN_PARAMETERS
from cmcformula.models.entry_points.glm import fit_formula
from cmcformula.models.results.fit import Fit


@accept_aliases(FIT_RULES)
def coxph(formula: str, data: Any, *, ties: str | None = None, **options: Any) -> Fit:
    """Fit Cox's proportional hazards model, as R's ``survival::coxph`` does.

    Parameters
    ----------
    formula : str
        The response is ``Surv(time, status)`` or ``Surv(start, stop, event)``; ``strata()`` terms
        are optional. A term ``cluster(id)`` is the same as ``cluster="id"``.
    data : DataFrame, polars frame or dict of columns
    ties : {"efron", "breslow"}, optional
        By default "efron". R's name `method` is an alias.
    **options
        `weights`, `offset`, `subset`, `na_action`, `contrasts`, `functions`, `start`, `cluster`,
        `robust`, `survey_weights` and `survey_strata`, as in `glm`. As in R, non-integer weights
        imply robust standard errors, unless ``robust=False``.

    Returns
    -------
    Fit
        It adds ``concordance``, ``concordance_se``, ``survfit()`` and ``cox_zph()``.

    Examples
    --------
    >>> trial = {"days": [4, 3, 1, 1, 2, 2, 3], "died": [1, 1, 1, 0, 1, 1, 0],
    ...          "dose": [0, 2, 1, 1, 1, 0, 0]}
    >>> coxph("Surv(days, died) ~ dose", trial).coef.round(3).tolist()
    [0.461]
    """
    sandwich = all(options.get(name) is None for name in ("robust", *ROBUST_FEATURES))
    return _fit_survival_model(formula, data, Cox(sandwich=sandwich), options | {"ties": ties})


@accept_aliases(FIT_RULES)
def clogit(formula: str, data: Any, **options: Any) -> Fit:
    """Fit matched sets by their exact conditional likelihood, as R's ``survival::clogit`` does.

    Parameters
    ----------
    formula : str
        The response is 1 for a case and 0 for a control, and ``strata()`` identifies the sets.
        A set may have any number of cases and controls.
    data : DataFrame, polars frame or dict of columns
    **options
        `weights`, `offset`, `subset`, `na_action`, `contrasts`, `functions` and `start`, as in
        `glm`. All rows of a set must have the same weight.

    Returns
    -------
    Fit
        It adds ``concordance`` and ``concordance_se``.

    Examples
    --------
    >>> pairs = {"pair": [1, 1, 2, 2, 3, 3], "case": [1, 0] * 3, "smoker": [1, 0, 1, 0, 0, 1]}
    >>> clogit("case ~ smoker + strata(pair)", pairs).tidy(exponentiate=True).estimate.round(3)[0]
    np.float64(2.0)
    """
    return _fit_survival_model(formula, data, Clogit(), options)


def _fit_survival_model(
    formula: str, data: Any, family: Likelihood, options: dict[str, Any]
) -> Fit:
    arguments = {"formula": formula, "data": data} | options
    # As in R, factor coding is the same whether or not the formula removes the intercept.
    parameters = (*DESIGN_PARAMETERS, "ties", "start")
    return fit_formula(family, arguments, parameters, force_intercept=True)
