"""Fit one linear or generalized linear model."""

from collections.abc import Callable, Iterable, Mapping
from inspect import signature
from typing import Any

from numpy.typing import ArrayLike

from cmcformula.aliases import FIT_RULES, accept_aliases
from cmcformula.arguments import validate_flag
from cmcformula.errors import CmcError
from cmcformula.formula.parsing.syntax import Node, make_name_node, parse_formula
from cmcformula.likelihoods.fitting import fit_model
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.least_squares.likelihood import LinearModel
from cmcformula.models.entry_points.arguments import (
    DESIGN_PARAMETERS,
    bind_arguments,
    select_arguments,
)
from cmcformula.models.results.fit import Fit, emit_fit_warnings, warn_if_sampling_weights


@accept_aliases(FIT_RULES)
def glm(
    formula: str,
    data: Any,
    family: Any = "gaussian",
    *,
    link: str | None = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    subset: Any = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    start: ArrayLike | None = None,
    firth: bool = False,
    **options: Any,
) -> Fit:
    """Fit a generalized linear model, as R's ``glm`` and ``MASS::glm.nb`` do.

    Parameters
    ----------
    formula : str
        An R formula, such as ``"cbind(dead, alive) ~ sex * log(dose)"``.
    data : DataFrame, polars frame or dict of columns
        A list of completed frames gives a fit that is pooled over them by Rubin's rules.
    family : str, statsmodels family or Likelihood
        "gaussian", "binomial", "poisson", "Gamma", "inverse.gaussian", "quasipoisson",
        "quasibinomial", "negative_binomial" or "tweedie(1.5)". R's arguments may follow, as in
        ``"binomial(link='probit')"``.
    link : str, optional
        R's name for the link function; by default, the family's default link.
    weights, offset, subset : str or array, optional
        A column name, an R expression or one value per row. Weights are R's prior weights.
    exposure : str or array, optional
        As in statsmodels, its logarithm is added to the offset.
    na_action : {"omit", "exclude", "fail", "impute"}
        Incomplete rows are dropped and counted; under "exclude" they are also NaN in fitted
        values, residuals and predictions; under "fail" they raise an error. "impute" imputes
        missing predictors and pools the fits; it takes the options ``seed`` and ``m=20``.
    contrasts : dict, optional
        Contrast codings by factor, such as ``{"tension": "contr.sum"}``.
    functions : dict, optional
        User-defined functions, keyed by their names in the formula.
    start : array, optional
        Starting coefficients. They are never required, but select among local maxima.
    firth : bool
        Fit a logistic model by Firth's penalized likelihood, whose estimates are finite under
        separation. Intervals and tests are then penalized likelihood ratios, as in logistf.
    **options
        Options specific to the model class, and R's and statsmodels' aliases of arguments.

    Returns
    -------
    Fit

    Examples
    --------
    >>> trial = {"dose": [0, 1, 2, 3], "dead": [1, 4, 9, 13], "alive": [19, 16, 11, 7]}
    >>> fit = glm("cbind(dead, alive) ~ dose", trial, family="binomial")
    >>> fit.df_residual
    2
    """
    arguments = select_arguments(locals(), (*DESIGN_PARAMETERS, "link", "start")) | options
    arguments |= {"firth": True} if validate_flag("firth", firth) else {}
    return fit_formula(family, arguments, signature(glm).parameters)


def lm(formula: str, data: Any, **options: Any) -> Fit:
    """Fit a linear model by least squares, as R's ``lm`` does.

    The estimates are those of a gaussian `glm`. The printouts and conventions are ``lm``'s:
    ``confint`` uses t quantiles, ``anova``, ``drop1`` and ``add1`` give sums of squares, and they
    and `step` show n ln(RSS / n) + 2 rank as the AIC. ``predict`` takes ``interval="confidence"``
    or ``"prediction"``, and ``level``.

    Parameters
    ----------
    formula : str
    data : DataFrame, polars frame or dict of columns
    **options
        `weights`, `offset`, `subset`, `na_action`, `contrasts` and `functions`, as in `glm`.

    Returns
    -------
    Fit
        It adds ``r_squared``, ``adj_r_squared``, ``sigma`` and ``f_statistic``, as does any fit
        by least squares.

    Examples
    --------
    >>> round(lm("y ~ x", {"x": [1, 2, 3, 4], "y": [2, 1, 4, 5]}).r_squared, 2)
    0.72
    """
    if unsupported := options.keys() & {"family", "link"}:
        raise CmcError(f"lm does not support {min(unsupported)}=; use glm")
    return glm(formula, data, LinearModel(resolve_family("gaussian")), **options)


def fit_formula(
    family: Any, arguments: dict[str, Any], parameters: Iterable[str], force_intercept: bool = False
) -> Fit:
    """Fit the result of `bind_arguments` from any "start" in `arguments`, and emit its warnings."""
    start = arguments.pop("start", None)
    design, likelihood = bind_arguments(family, arguments, parameters, force_intercept)
    right = parse_formula(arguments["formula"])[1]
    # The printed call shows cluster() as the argument cluster=.
    is_rewritten = has_dot(right) or any(node.is_call("cluster") for node in right.walk_tree())
    formula_text = None if is_rewritten else f"{design.response_label} ~ {right.text}"
    model = fit_model(likelihood, design, formula_text, start)
    warn_if_sampling_weights(model)
    return emit_fit_warnings(Fit(model))


def has_dot(side: Node) -> bool:
    return side.substitute_dot(make_name_node("x")).text != side.text
