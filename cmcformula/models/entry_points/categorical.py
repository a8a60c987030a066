"""Fit one model of a categorical response."""

from typing import Any

from cmcformula.models.entry_points.glm import glm
from cmcformula.models.results.fit import Fit


def polr(
    formula: str, data: Any, *, link: str | None = None, method: str | None = None, **options: Any
) -> Fit:
    """Fit a cumulative link model to ordered categories, as ``MASS::polr`` does.

    The model is P(y <= k) = F(threshold[k] - eta), so a positive coefficient favours high levels.

    Parameters
    ----------
    formula : str
        The response is an ordered factor or integers. Order a text column with
        ``ordered(y, levels = c('Low', 'Medium', 'High'))``.
    data : DataFrame, polars frame or dict of columns
    link, method : {"logit", "probit", "cloglog"}, optional
        `method` is R's name for `link`, and "logistic" is R's name for the default, "logit".
    **options
        `weights` (case counts), `offset`, `subset`, `na_action`, `contrasts`, `functions`, `start`,
        `cluster`, `robust`, `survey_weights` and `survey_strata`, as in `glm`.

    Returns
    -------
    Fit
        The thresholds are the last coefficients. `predict` returns the most probable "class" (the
        default), each level's "probs", the "link" or the "terms".

    Examples
    --------
    >>> trial = {"dose": [0, 0, 0, 1, 1, 1], "relief": [1, 2, 3] * 2, "n": [12, 6, 2, 4, 7, 9]}
    >>> polr("relief ~ dose", trial, weights="n").coef.round(2).to_dict()
    {'dose': 1.87, '1|2': 0.42, '2|3': 2.09}
    """
    return glm(formula, data, "ordinal", link=link, method=method, **options)


def multinom(formula: str, data: Any, **options: Any) -> Fit:
    """Fit a multinomial logit to unordered categories, as ``nnet::multinom`` does.

    Parameters
    ----------
    formula : str
        The response is a factor, text or integers. The first level is the baseline; choose
        another with ``relevel(factor(y), ref = 'b')``.
    data : DataFrame, polars frame or dict of columns
    **options
        `weights` (case counts), `subset`, `na_action`, `contrasts`, `functions`, `start`,
        `cluster`, `robust`, `survey_weights` and `survey_strata`, as in `glm`; and `offset`, if
        there are two levels.

    Returns
    -------
    Fit
        The coefficients are ordered by level, with labels such as ``bus:income``. `predict` returns
        the most probable "class" (the default), each level's "probs", or the log odds, "link".

    Examples
    --------
    >>> trips = {"mode": ["bike", "bus", "car"] * 2, "rain": [0] * 3 + [1] * 3}
    >>> fit = multinom("mode ~ rain", trips, weights=[10, 5, 5, 2, 8, 10])
    >>> fit.predict({"rain": [0, 1]}).tolist()
    ['bike', 'car']
    """
    return glm(formula, data, "multinomial", **options)
