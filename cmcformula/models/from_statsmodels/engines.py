"""Reads the terms and factors of a formula that patsy or formulaic has evaluated."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from formulaic import Formula
lazy from formulaic.transforms import TRANSFORMS
lazy from formulaic.utils.layered_mapping import LayeredMapping
lazy from formulaic.utils.stateful_transforms import stateful_eval
lazy from patsy import ModelDesc


class EngineFactor(NamedTuple):
    """A Python expression in a term.

    `evaluate` maps a table to its values, with any fitted knots and scaling. `namespace` resolves
    the names that are not columns. `coding` has a row for each level and one column fewer.
    """

    code: str
    evaluate: Callable[[Any], Any]
    namespace: Any
    is_categorical: bool
    coding: pd.DataFrame | None


def read_terms(model: Any, namespace: Mapping[str, Any]) -> list[list[EngineFactor]]:
    """Return the factors of each term, in the formula's order; the intercept has none.

    Only formulaic needs `namespace`, because patsy stores its own.
    """
    spec, formula = model.data.model_spec, model.formula
    if hasattr(spec, "factor_infos"):
        written = ModelDesc.from_formula(formula).rhs_termlist if isinstance(formula, str) else []
        read_factor = partial(_read_patsy_factor, spec)
    else:
        written = Formula(formula, _ordering="none").rhs if isinstance(formula, str) else []
        # A factor may outlive the call, so it must not hold the caller's other variables.
        names = set(re.findall(r"\w+", str(formula))) - {
            *map(str, spec.variables_by_source.get("data", ()))
        }
        used_values = {name: namespace[name] for name in names if name in namespace}
        read_factor = partial(_read_formulaic_factor, spec, used_values)
    indices = {term: index for index, term in enumerate(written)}
    terms = sorted(spec.terms, key=lambda term: indices.get(term, -1))
    return [[read_factor(f) for f in term.factors if str(f) != "1"] for term in terms]


def _read_patsy_factor(spec: Any, factor: Any) -> EngineFactor:
    info, coding = spec.factor_infos[factor], None
    for subterm in (*subterms for subterms in spec.term_codings.values()):
        contrast = subterm.contrast_matrices.get(factor)
        if contrast is not None and contrast.matrix.shape[1] < len(info.categories):
            names = [suffix.strip("[]") for suffix in contrast.column_suffixes]
            coding = pd.DataFrame(contrast.matrix, list(info.categories), names)
    evaluate = partial(_evaluate_patsy, factor, info.state)
    namespace = info.state["eval_env"].namespace
    return EngineFactor(factor.code, evaluate, namespace, info.type == "categorical", coding)


def _evaluate_patsy(factor: Any, state: Any, table: Any) -> Any:
    values = factor.eval(state, table)
    return values.data if hasattr(values, "contrast") else values  # C() wraps its argument


def _read_formulaic_factor(spec: Any, namespace: Mapping[str, Any], factor: Any) -> EngineFactor:
    contrasts = spec.factor_contrasts.get(factor)
    coding = None if contrasts is None else pd.DataFrame(contrasts.get_coding_matrix())
    evaluate = partial(_evaluate_formulaic, factor.expr, spec, namespace)
    return EngineFactor(factor.expr, evaluate, namespace, contrasts is not None, coding)


def _evaluate_formulaic(code: str, spec: Any, namespace: Mapping[str, Any], table: Any) -> Any:
    scope = LayeredMapping(LayeredMapping(table, name="data"), namespace, TRANSFORMS)
    values = stateful_eval(code, scope, None, spec.transform_state, spec)
    values = getattr(values, "__wrapped__", values)
    if isinstance(values, dict):
        return np.column_stack([v for key, v in values.items() if not str(key).startswith("__")])
    return values
