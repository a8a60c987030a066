"""Exact model selection from a formula and data."""

import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import signature
from typing import Any

from cmcformula.aliases import SELECTION_RULES, accept_aliases
from cmcformula.arguments import validate_fraction
from cmcformula.criteria import Criterion
from cmcformula.formula import Design
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.fitting import build_selection_loss
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.messages import format_family
from cmcformula.likelihoods.weight_checks import validate_frequency_weights
from cmcformula.models.entry_points.arguments import (
    DESIGN_PARAMETERS,
    bind_arguments,
    is_imputing,
    select_arguments,
)
from cmcformula.models.entry_points.full_model import bind_full_model
from cmcformula.models.entry_points.treatment import TreatmentStage, find_treatment
from cmcformula.models.results.default_criteria import DefaultCriteria
from cmcformula.models.results.holdout import split_holdout
from cmcformula.models.results.refits import FullModel, Refits
from cmcformula.models.results.selection import Selection
from cmcformula.selection import Selector
from cmcformula.selection.double_selection import DoubleSelector
from cmcformula.selection.options import SearchOptions
from cmcformula.space import Constraints, build_space

_MAX_FORMULA_LENGTH = 2000
_CONSTRAINT_PARAMETERS = tuple(signature(Constraints).parameters)


@accept_aliases(SELECTION_RULES)
def cmc(
    formula: Any,
    data: Any = None,
    family: Any = None,
    *,
    link: str | None = None,
    alpha: float = 0.5,
    criteria: Iterable[str | Criterion] | str | Criterion | None = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    subset: Any = None,
    na_action: str | None = None,
    contrasts: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    hierarchy: str = "strong",
    keep: Sequence[str] | None = None,
    treatment: str | None = None,
    groups: Sequence[Sequence[str]] | None = None,
    ordered: Sequence[Sequence[str]] | bool | None = None,
    requires: Mapping[str, Sequence[str]] | None = None,
    exclusive: Sequence[Sequence[str]] | None = None,
    max_size: int | None = None,
    max_terms: int | None = None,
    at_most: Sequence[tuple[int, Sequence[str]]] | None = None,
    max_correlation: float | None = None,
    holdout: float | None = None,
    seed: int | None = None,
    time_limit: float | None = 60,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **family_options: Any,
) -> Selection:
    """Find the best model of every size, exactly, and select among them.

    This replaces R's ``regsubsets``, ``bestglm`` and ``step`` for any GLM. Selection is by term,
    so a factor's dummies stay together, and a model's size is its rank excluding the intercept.

    Parameters
    ----------
    formula
        The full model, as in R: ``"y ~ x1 + x2 * x3"``, or ``"y ~ ."``. Or a fitted model: a `Fit`,
        or a statsmodels result made from a formula, which supplies the data and model arguments.
    data
        A pandas or polars DataFrame, or a dict of columns. A list of completed frames gives one
        selection over all those imputations, with pooled fits.
    family, link, weights, offset, exposure, subset, contrasts, functions
        As for `glm`, so a formula's default family is "gaussian". The rows are determined once,
        from the full formula.
    na_action
        As for `glm`, but by default it is an error if over half of the rows that have a response
        have missing predictors. ``"omit"`` drops those rows and continues. ``"impute"`` makes one
        selection over 20 imputations, or `m`, drawn with `seed`.
    alpha
        The level of the `CMC` named ``"cmc"``, which by default selects ``Selection.model``. 0.5
        balances false inclusions and exclusions; 0.9 behaves much like AIC and 0.1 much like BIC.
    criteria
        The rows of ``Selection.selections``, as names or objects. The first is the primary
        criterion, which selects ``Selection.model``. By default, CMC at `alpha`, 0.9 and 0.1, and
        every named penalty. Any other criterion can be passed to ``select`` later.
    hierarchy
        ``"strong"``: a term requires each of its margins and lower powers in the formula.
        ``"weak"``: an interaction requires one of its immediate margins. ``"none"``: interactions
        and powers are unconstrained. A margin that a term spans, such as ``x`` in ``x:a`` for a
        factor ``a``, is always required. ``poly(x, d)`` is searched over its degrees.
    keep
        Terms forced into every model, together with the terms that they require.
    treatment
        A term whose effect is to be estimated, by double selection: the terms that predict it are
        selected first, and are then kept with it in every model, so that its ordinary interval is
        valid. `time_limit` covers both selections, and resampling repeats both.
    groups
        Lists of terms; each list is included entirely or not at all.
    ordered
        Lists of terms, in which each term requires the previous one. True orders the whole formula.
    requires
        ``{"b": ["a"]}`` admits ``b`` only with ``a``.
    exclusive
        Lists of terms; a model has at most one term from each list.
    max_size
        The maximum model size. There is no default limit unless the full model has no residual
        degrees of freedom; then it is floor(n / ln n).
    max_terms
        The maximum number of terms, excluding `keep` and what it requires. A factor is one term.
    at_most
        ``[(2, ["a", "b", "c"])]`` admits at most two of those terms.
    max_correlation
        Two terms whose largest canonical correlation exceeds this are mutually exclusive, unless
        one requires the other or both are in `keep`.
    holdout, seed
        The fraction of rows to hold out at random, and the random seed. The selection uses the
        other rows, and each selected model is fitted to the held-out rows, so that its tests and
        intervals are unaffected by the selection.
    time_limit
        Seconds, or None for no limit. On timeout the search warns and returns the best models
        found, marked as not proven; ``Selection.resume`` continues it.
    n_jobs
        The number of workers for a long search; by default, one per core.
    progress
        Whether to show a progress bar; by default, for a long search in a terminal or notebook.
    **family_options
        Options specific to the model class.

    Returns
    -------
    Selection

    Examples
    --------
    >>> import statsmodels.datasets.statecrime as statecrime
    >>> crime = statecrime.load_pandas().data
    >>> cmc("murder ~ . - violent", crime, alpha=0.1).model.terms
    ('single', 'white')
    """
    arguments, start_time = locals(), time.perf_counter()
    defaults = DefaultCriteria.from_arguments(alpha, criteria)
    options = SearchOptions(time_limit, n_jobs, progress)
    constraints = Constraints(**select_arguments(arguments, _CONSTRAINT_PARAMETERS))
    model_arguments = select_arguments(arguments, (*DESIGN_PARAMETERS, "link")) | family_options
    model_arguments |= {"seed": seed} if is_imputing(arguments) else {}
    if isinstance(formula, str):
        family = "gaussian" if family is None else family
        design, likelihood = bind_arguments(family, model_arguments, parameters=arguments)
    else:
        design, likelihood = bind_full_model(formula, model_arguments | {"family": family})
        robust = likelihood.obs.robust
        model_arguments = {
            "formula": design.formula,
            "robust": (robust and robust.is_explicit) or None,
        }
    call = _format_call(family, model_arguments, design, likelihood)
    if treated := None if treatment is None else find_treatment(design, treatment):
        constraints.keep += (treated.label,)
        call = f"{call[:-1]}, treatment = {treated.label})"
    split = None
    if holdout is not None:
        split = split_holdout(design, likelihood, validate_fraction("holdout", holdout), seed)
        design = split.build_selection_design()
        likelihood = bind_design(likelihood, design)

    # max_correlation needs the columns of every factor, so it rules out absorbing a kept one.
    loss = build_selection_loss(likelihood, design, constraints.keep * (max_correlation is None))
    blocks = loss.solver.build_blocks(design)
    is_declared = design.weight_type is not None
    weight_warnings = validate_frequency_weights(likelihood, blocks.values, is_declared)
    full = FullModel(loss, design)
    space = build_space(design, blocks, constraints)
    kind = DoubleSelector if treated else Selector
    selector = kind(blocks.values, loss, space, defaults.criteria, full=full.get_estimate)
    if treated and isinstance(selector, DoubleSelector):
        stage = TreatmentStage(design, treated, constraints, selector, defaults.primary)
        selector.treatment = stage.build_problem()
    refits = Refits(design, selector, split, full.emit_warnings(selector, weight_warnings))
    return Selection(call, refits, defaults, options, options.compute_remaining_time(start_time))


def _format_call(family: Any, arguments: dict[str, Any], design: Design, model: Likelihood) -> str:
    """Format the call for display in summaries."""
    label = family if isinstance(family, str) else format_family(model)
    options = select_arguments(arguments, arguments.keys() - DESIGN_PARAMETERS)
    displayed = {"family": model.wording.implied_family or label, **options, **design.arguments}
    if design.imputations:
        displayed = {"data": f"<{len(design.imputations)} imputations>"} | displayed
    assignments = (f"{name} = {value}" for name, value in displayed.items() if value is not None)
    formula = textwrap.shorten(arguments["formula"], _MAX_FORMULA_LENGTH, placeholder=" ...")
    return f"cmc({formula}, {', '.join(assignments)})"
