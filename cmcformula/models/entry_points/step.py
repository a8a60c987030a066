"""Stepwise selection by AIC, following the same path as R's ``step``."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from cmcformula.aliases import STEP_RULES, accept_aliases
from cmcformula.arguments import validate_flag, validate_integer, validate_option
from cmcformula.errors import CmcError, emit_warning
from cmcformula.formula import Term
from cmcformula.formula.parsing.syntax import parse_formula
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.fitted import Fitted, attach_data
from cmcformula.likelihoods.fitting import fit_model
from cmcformula.likelihoods.weight_checks import validate_frequency_weights
from cmcformula.models.entry_points.glm import has_dot
from cmcformula.models.postestimation import anova, scopes
from cmcformula.models.results.fit import Fit, emit_fit_warnings
from cmcformula.report.formatting.anova_table import build_anova_table
from cmcformula.report.formatting.numbers import format_number


@accept_aliases(STEP_RULES)
def step(
    fit: Fit,
    scope: Any = None,
    direction: str | None = None,
    k: float = 2,
    trace: bool = True,
    *,
    steps: int = 1000,
    data: Any = None,
) -> Fit:
    """Select a model by adding or dropping one term at a time, as R's ``step`` does.

    The path can end at a local optimum; `cmc` finds the global optimum.

    Parameters
    ----------
    fit : Fit
        The starting model. Every model on the path is fitted to its rows.
    scope : str, Fit or dict, optional
        The largest model, such as ``"~ .^2"``, where ``.`` is the starting model; or
        ``{"lower": "~ x", "upper": "~ x * z"}``. By default, the starting model.
    direction : {"both", "backward", "forward"}, optional
        By default "both" if there is a scope, and "backward" otherwise.
    k : float
        The penalty per coefficient: 2 for AIC, ``log(fit.nobs)`` for BIC.
    trace : bool
        Whether to print each step, as R does.
    steps : int
        The maximum number of steps.
    data : DataFrame, optional
        The training data. An unpickled fit requires it to add new variables.

    Returns
    -------
    Fit
        Its `path` lists the steps, like the ``anova`` component of R's result.
    """
    if not isinstance(fit, Fit):
        raise CmcError("step requires a fitted model, as in step(glm('y ~ .', data))")
    default = "backward" if scope is None else "both"
    direction = validate_option(
        "direction", default if direction is None else direction, ("both", "backward", "forward")
    )
    model, trace = attach_data(fit._model, data), validate_flag("trace", trace)
    anova.check_penalty(k)
    model.inference.validate_stepwise_support()
    lower, upper = _resolve_scope_bounds(model, scope)
    _validate_weights(model, () if direction == "backward" else upper)
    if direction != "backward" and not scopes.find_addable_terms(model.design.terms, upper):
        can_return = direction == "both" and scopes.find_droppable_terms(model.design.terms, lower)
        if not (lower and can_return):
            _warn_if_dot_scope(model, scope)
    history = [_record_step("", model, k, trace)]
    for _ in range(validate_integer("steps", steps, minimum=0)):
        terms = model.design.terms
        drops = scopes.find_droppable_terms(terms, lower) if direction != "forward" else []
        adds = scopes.find_addable_terms(terms, upper) if direction != "backward" else []
        change = _find_best_change(model, drops, adds, k, trace)
        if change is None:
            break
        design = model.design.update_formula(f". ~ . {change[0]} ({change[2:]})", same_rows=True)
        model = fit_model(bind_design(model.likelihood, design), design)
        history.append(_record_step(change, model, k, trace))
        if history[-1][-1] >= history[-2][-1] + 1e-7:
            break
    path = pd.DataFrame(history, columns=["Step", "Resid. Df", "Resid. Dev", "AIC"])
    path.insert(1, "Df", path["Resid. Df"].diff())
    path.insert(2, "Deviance", path["Resid. Dev"].diff().abs())
    return emit_fit_warnings(fit._derive_fit(model, path), known=fit.notes)


def _record_step(change: str, model: Fitted, k: float, trace: bool) -> tuple[Any, ...]:
    """Return the row of `path` for `model`, and print its heading if `trace`."""
    aic = model.inference.extract_aic(k)
    if trace:
        heading = "\nStep" if change else "Start"
        print(f"{heading}:  AIC={format_number(round(aic, 2))}\n{model.formula_text}\n")
    return change, model.statistics.df_residual, model.estimate.deviance, aic


def _resolve_scope_bounds(model: Fitted, scope: Any) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
    """Return the terms of the lower and upper models of `scope`."""
    design = model.design
    if scope is None:
        return (), design.terms
    bounds = scope if isinstance(scope, Mapping) else {"upper": scope}
    parsed = {
        validate_option("a key of scope", key, ("lower", "upper")): scopes.parse_scope(design, rhs)
        for key, rhs in bounds.items()
        if rhs is not None
    }
    lower, upper = parsed.get("lower", ()), parsed.get("upper", ())
    scopes.check_term_subset(lower, design.terms, "the lower scope", "the model")
    if "upper" in parsed:
        scopes.check_term_subset(design.terms, upper, "the model", "the upper scope")
    return lower, upper


def _validate_weights(model: Fitted, upper: tuple[Term, ...]) -> None:
    """Validate the weights as `cmc` does, using the model matrix of the `upper` scope."""
    design = model.design
    if "weights" not in design.arguments:
        return
    formula = " + ".join([". ~ .", *(f"({term.label})" for term in upper)])
    matrix = (
        design.update_formula(formula, same_rows=True).build_matrix() if upper else model.matrix
    )
    is_declared = design.weight_type is not None
    for warning in validate_frequency_weights(model.likelihood, matrix.values, is_declared):
        emit_warning(str(warning), type(warning))


def _warn_if_dot_scope(model: Fitted, scope: Any) -> None:
    """Warn that '.' in `scope` means the starting model's terms, not all data columns."""
    upper = scope.get("upper") if isinstance(scope, Mapping) else scope
    if not isinstance(upper, str):
        return
    sides = parse_formula(model.design.formula)
    used = {name for side in sides if side for name in side.iter_names()}
    has_unused = not used.issuperset(map(str, model.design.data.columns))
    if has_unused and has_dot(parse_formula(upper if "~" in upper else f"~ {upper}")[1]):
        full_formula = f"{model.design.response_label} ~ ."
        emit_warning(
            f"The scope {upper!r} has no terms to add: as in R, '.' there means the starting "
            f"model's terms. To include all data columns, use scope=glm({full_formula!r}, data)."
        )


def _find_best_change(
    model: Fitted, drops: list[Term], adds: list[Term], k: float, trace: bool
) -> str | None:
    """Return the change with the lowest AIC, such as "- x", or None if none lowers the AIC."""
    rows: dict[str, dict[str, float]] = {}
    for sign, terms, build_table in (("-", drops, anova.drop1), ("+", adds, anova.add1)):
        if not terms:
            continue
        current, *changed = build_table(model, terms, None, k).to_dict("records")
        rows.setdefault("<none>", current)
        rows.update(zip((f"{sign} {term.label}" for term in terms), changed, strict=True))
        # Drop a fully aliased term (Df == 0) first.
        if sign == "-" and (redundant := [name for name, row in rows.items() if row["Df"] == 0]):
            return redundant[-1]
    # Round so that floating-point error does not reorder ties.
    names = sorted((n for n in rows if rows[n]["Df"] != 0), key=lambda n: round(rows[n]["AIC"], 9))
    if trace and names:
        columns = {column: [rows[name][column] for name in names] for column in rows["<none>"]}
        print(build_anova_table(columns, names, ""))
    return names[0] if names and names[0] != "<none>" else None
