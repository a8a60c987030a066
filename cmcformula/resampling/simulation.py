"""Monte Carlo estimates of how accurately each criterion recovers a known model."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import MAX_COUNT, is_number, validate_fraction, validate_integer
from cmcformula.criteria import Criterion, resolve_criteria
from cmcformula.errors import CmcError, emit_warning
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.likelihoods.registry import resolve_likelihood
from cmcformula.likelihoods.wald.selection_loss import choose_selection_loss
from cmcformula.numerics.linalg import Floats
from cmcformula.resampling.data_generation import (
    DataGeneratingProcess,
    Scenario,
    draw_normal_predictors,
    read_coefficients,
)
from cmcformula.resampling.runs import (
    TIME_LIMIT,
    RunResult,
    build_criterion_index,
    build_warning_table,
    make_random_generator,
    run_selection,
    run_tasks,
)
from cmcformula.selection import Selector
from cmcformula.selection.options import SearchOptions
from cmcformula.space import Constraints
from cmcformula.space.logic import is_consistent

_CONSTRAINT_PARAMETERS = tuple(signature(Constraints).parameters)
_CHOICE_MEASURES = ("false_active", "false_inactive", "exact", "kl_risk", "mean_size")
_MEASURES = (*_CHOICE_MEASURES, "true_in_ml_set", "ml_set_holds_active")


def simulate(
    design: Any,
    coef: Sequence[float] | Mapping[str, float] | pd.Series,
    family: Any = "gaussian",
    *,
    formula: str = "~ .",
    intercept: float | None = None,
    link: str | None = None,
    dispersion: float = 1.0,
    theta: float | None = None,
    rho: float = 0.0,
    runs: int = 200,
    seed: Any = None,
    alpha: float = 0.5,
    criteria: Iterable[str | Criterion] | str | Criterion | None = None,
    weights: Any = None,
    offset: Any = None,
    contrasts: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    hierarchy: str = "strong",
    keep: Sequence[str] | None = None,
    groups: Sequence[Sequence[str]] | None = None,
    ordered: Sequence[Sequence[str]] | bool | None = None,
    requires: Mapping[str, Sequence[str]] | None = None,
    exclusive: Sequence[Sequence[str]] | None = None,
    max_size: int | None = None,
    max_terms: int | None = None,
    at_most: Sequence[tuple[int, Sequence[str]]] | None = None,
    max_correlation: float | None = None,
    time_limit: float | None = TIME_LIMIT,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Simulate responses from a known model, run the selection, and score each criterion.

    A term is *active* if any of its true coefficients is nonzero. Each degree of a ``poly``
    counts as a term, and is active if it or a higher degree has a nonzero coefficient.

    Parameters
    ----------
    design
        ``(n, p)`` for p standard normal predictors, redrawn in every run; a DataFrame or a
        matrix, which stays fixed; or a function that builds one from a numpy Generator in every
        run. Unnamed columns are named x1, x2, ...
    coef
        The true coefficients: one for each model matrix column except the intercept, or a dict
        by column name, in which omitted columns are zero. A fit's ``.coef`` is accepted.
    family, link, weights, offset, contrasts, functions
        As for `glm`. Binomial `weights` are numbers of trials; counts take an offset, not weights.
    formula
        The full model; by default, every column. The left side is optional; a response given
        there is replaced by the simulated one.
    intercept
        The true intercept: 0, unless given here or as "(Intercept)" in `coef`.
    dispersion
        The true dispersion of a family that has one; for the Gaussian, the noise variance.
    theta
        The true shape for ``family="negative_binomial"``, whose models still estimate it.
    rho
        For an ``(n, p)`` design, the correlation of xi and xj is ``rho ** abs(i - j)``.
    runs, seed
        The number of simulated data sets, and the random seed. Results do not depend on `n_jobs`.
    alpha, criteria, hierarchy, keep, groups, ordered, requires, exclusive, max_size
        As for `cmc`. The data do not depend on these, so calls with one seed are paired.
    max_terms, at_most, max_correlation
        As for `cmc`. Correlations are computed from each run's predictors.
    time_limit, n_jobs, progress
        Seconds for each run's search; the number of workers; whether to show a progress bar.

    Returns
    -------
    DataFrame
        One row per criterion, with means over the runs in which it selected a model. Each of these
        columns is followed by its Monte Carlo standard error, with the suffix ``_se``:

        - `false_active`: the fraction of the inactive terms that are selected.
        - `false_inactive`: the fraction of the active terms that are not selected.
        - `exact`: whether the selected model is the true model.
        - `kl_risk`: the Kullback-Leibler divergence of the selected fit from the true model, summed
          over the design's rows; for least squares, ``sum((mu - fitted)**2) / (2 * dispersion)``.
        - `mean_size`: the size of the selected model.
        - `true_in_ml_set`: whether the ML set contains the true model.
        - `ml_set_holds_active`: whether all its models of the true size or larger contain every
          active term. Like `true_in_ml_set`, it is over all runs and equal for all criteria.

        Three run counts follow: `answered`; `separated`, in which some criterion's model
        separated the data; and `unproven`, in which the search timed out or a fit failed.

    Examples
    --------
    >>> result = simulate((200, 6), [1, 1, 1, 0, 0, 0], runs=50, seed=1, criteria=["aic", "bic"])
    >>> result["false_inactive"].tolist()
    [0.0, 0.0]
    """
    arguments = locals()
    options = SearchOptions(time_limit, n_jobs, progress)
    rng = make_random_generator(seed)
    generators = rng.spawn(validate_integer("runs", runs, minimum=1, maximum=MAX_COUNT))
    likelihood = resolve_likelihood(family, link=link)
    constraints = Constraints(**{name: arguments[name] for name in _CONSTRAINT_PARAMETERS})
    if not hasattr(likelihood, "make_simulator"):
        raise_unsupported(likelihood, "simulate")
    coefficients, simulator = read_coefficients(coef), likelihood.make_simulator(dispersion, theta)
    inputs = {"weights": weights, "offset": offset, "contrasts": contrasts, "functions": functions}
    scenario = Scenario(formula, coefficients, intercept, simulator, constraints, inputs)
    if isinstance(design, tuple | list) and len(design) == 2 and pd.api.types.is_scalar(design[0]):
        design = partial(draw_normal_predictors, design[0], design[1], rho)
    elif not (is_number(rho) and rho == 0):
        raise CmcError("rho applies only to design=(n, p); omit it for a user-defined design")
    draw = design if callable(design) else None
    try:
        predictors = draw(copy.deepcopy(generators[0])) if draw else design
    except TypeError as error:
        raise CmcError(
            f"the design function failed when called with a numpy Generator ({error}); it must "
            "accept that one argument, as in lambda rng: rng.normal(size=(100, 5))"
        ) from error
    process = scenario.build_process(predictors)
    literals = [unit + 1 for unit in process.active] + [-unit - 1 for unit in process.inactive]
    if not is_consistent(process.space.rules, literals, process.size):
        true_terms = " + ".join(process.space.get_labels(sorted(process.active))) or "no terms"
        emit_warning(
            f"the true model ({true_terms}) violates the hierarchy or another constraint, so no "
            "criterion can recover it exactly"
        )
    criteria = resolve_criteria(criteria, validate_fraction("alpha", alpha))
    labels = build_criterion_index(criteria, likelihood)
    task = partial(_run_experiment, draw or process, scenario, likelihood, criteria, options)
    outcomes, measures = zip(*run_tasks(task, generators, "Simulation", options), strict=True)

    warning_table, table = build_warning_table(outcomes, "run"), pd.DataFrame()
    for name, values in zip(_MEASURES, np.stack(measures).transpose(2, 0, 1), strict=True):
        by_run = pd.DataFrame(values)
        # An infinite risk has no standard error.
        with np.errstate(invalid="ignore", over="ignore"):
            table[name], table[f"{name}_se"] = by_run.mean(), by_run.sem()
    table["answered"] = pd.DataFrame(run.sizes for run in outcomes).count()
    return table.assign(**warning_table[["separated", "unproven"]].sum()).set_axis(labels)


def _run_experiment(
    design: DataGeneratingProcess | Callable[[np.random.Generator], Any],
    scenario: Scenario,
    likelihood: Likelihood,
    criteria: Sequence[Criterion],
    options: SearchOptions,
    rng: np.random.Generator,
) -> tuple[RunResult, Floats]:
    """Return one run and each criterion's `_MEASURES`. A callable `design` draws the predictors."""
    process = scenario.build_process(design(rng)) if callable(design) else design
    simulator, active, inactive = scenario.simulator, process.active, process.inactive
    likelihood = replace(likelihood, obs=simulator.draw_response(process.means, rng))
    selector = Selector(process.x, choose_selection_loss(likelihood), process.space, criteria)
    run = run_selection(lambda: selector, selector, options.time_limit, only_goals=False)
    measures = np.full((len(criteria), len(_MEASURES)), np.nan)
    if run.failure:
        return run, measures
    by_choice, by_ml_set = np.hsplit(measures, [len(_CHOICE_MEASURES)])
    for size, units in set(zip(run.sizes, run.units, strict=True)):
        if units is not None:
            false_active, false_inactive = inactive.intersection(units), active.difference(units)
            by_choice[[chosen == size for chosen in run.sizes]] = (
                len(false_active) / len(inactive) if inactive else np.nan,
                len(false_inactive) / len(active) if active else np.nan,
                not (false_active or false_inactive),
                simulator.compute_divergence(process.means, selector.fit_units(units)),
                size,
            )
    has_model = np.isfinite(selector.ml_set.loss[process.size :])
    large_models = selector.search.units[process.size :][has_model]
    has_active = large_models[:, list(active)].all(axis=1)
    is_true = has_active & ~large_models[:, list(inactive)].any(axis=1)
    by_ml_set[:] = is_true.any(), len(large_models) > 0 and has_active.all()
    return run, measures
