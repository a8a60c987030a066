"""Fit one mixed model."""

from typing import Any

from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.mixed.likelihood import Mixed
from cmcformula.models.entry_points.glm import glm
from cmcformula.models.results.fit import Fit


def lmer(formula: str, data: Any, *, reml: bool = True, **options: Any) -> Fit:
    """Fit a linear mixed model, as lme4's ``lmer`` does.

    Parameters
    ----------
    formula : str
        With random terms such as ``(1 | g)``, ``(1 | a/b)``, ``(x | g)`` or ``(x || g)``.
    data : DataFrame, polars frame or dict of columns
    reml : bool
        Whether to maximise the restricted likelihood. R's spelling ``REML`` is an alias.
    **options
        `weights`, `offset`, `subset`, `na_action`, `contrasts` and `functions`, as in `glm`.

    Returns
    -------
    Fit
        It adds ``ranef()``, ``varcorr()``, ``sigma`` and ``singular``.

    Examples
    --------
    >>> plots = {"block": list("aabbcc"), "dose": [0, 1] * 3, "crop": [3, 5, 6, 9, 4, 8]}
    >>> lmer("crop ~ dose + (1 | block)", plots).varcorr()["vcov"].round(3).tolist()
    [2.833, 0.5]
    """
    return glm(formula, data, Mixed(resolve_family("gaussian"), reml), **options)


def glmer(formula: str, data: Any, family: Any, *, link: str | None = None, **options: Any) -> Fit:
    """Fit a binomial or Poisson mixed model by Laplace's approximation, as lme4's ``glmer`` does.

    Parameters
    ----------
    formula : str
        With random terms, as in `lmer`.
    data : DataFrame, polars frame or dict of columns
    family : str or statsmodels family
        "binomial", with a logit, probit or cloglog link, or "poisson", with a log link.
    link : str, optional
    **options
        `weights`, `offset`, `subset`, `na_action`, `contrasts` and `functions`, as in `glm`.

    Returns
    -------
    Fit
        It adds ``ranef()``, ``varcorr()`` and ``singular``.
    """
    return glm(formula, data, Mixed(resolve_family(family, link)), **options)
