"""build_design, which parses and validates the formula and arguments of a model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from cmcformula.errors import CmcError, suggest_name
from cmcformula.formula.coding.contrasts import read_contrast_option
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.design.clusters import move_cluster_terms
from cmcformula.formula.design.imputed import build_from_frames
from cmcformula.formula.design.model_design import Design, assemble_design
from cmcformula.formula.design.model_frame import DesignInputs
from cmcformula.formula.evaluation.data import is_frame_list
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import read_na_action
from cmcformula.formula.parsing.syntax import make_name_node, parse_expression, parse_formula
from cmcformula.formula.parsing.terms import find_redundant_powers


def build_design(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    subset: Any = None,
    cluster: Any = None,
    survey_weights: Any = None,
    survey_strata: Any = None,
    exposure: Any = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    functions: Mapping[str, Any] | None = None,
) -> Design:
    """Apply an R formula to data, as R's ``model.frame`` and ``model.matrix`` do.

    Parameters
    ----------
    formula : str
        Such as ``"log(y) ~ x * factor(g) + offset(log(t))"``. It may have a ``Surv()``
        response, ``strata()`` and random terms; see `Design.validate_features`.
    data : DataFrame or dict of columns
        A list of completed frames gives an `ImputedDesign`.
    weights, offset, subset, cluster, survey_weights, survey_strata, exposure : str or array
        A column name, an expression in the columns, or one value for each row.
    na_action : {"omit", "exclude", "fail", "impute"}
        For rows with a missing value: drop them, drop them but let `Design.pad_dropped_rows`
        insert NaN, or raise CmcError. "impute" keeps the rows that lack only predictors, and the
        result must then be completed; see `incomplete`.
    contrasts : dict, optional
        Maps a factor's label to a name such as ``"contr.sum"`` or to a matrix.
    functions : dict, optional
        Additional functions and constants that the formula may use.
    """
    arguments = locals()
    response, right = parse_formula(formula)
    if is_frame_list(data):
        if read_na_action(na_action) == "impute":
            raise CmcError("data is a list of completed frames, so omit na_action='impute'")
        build = partial(build_design, **arguments)
        return build_from_frames(data, functions, [response, right], lambda f: build(data=f))
    if response is None:
        raise CmcError("a formula needs a response, one ~ and the terms, as in 'y ~ x + z'")
    if response.strip_parentheses().is_call("Surv"):
        right, arguments = move_cluster_terms(right, {"cluster": cluster})
        cluster = arguments["cluster"]
    if not isinstance(contrasts, Mapping | None):
        raise CmcError("contrasts must be a dict such as {'group': 'contr.sum'}")
    frame = data if isinstance(data, EvaluationFrame) else EvaluationFrame(data, functions)
    action = read_na_action(na_action)
    codings = {
        (make_name_node(name) if name in frame.keys else parse_expression(str(name))).text: (
            read_contrast_option(name, option)
        )
        for name, option in (contrasts or {}).items()
    }
    remedy = "impute them with na_action='impute', or drop the rows with na_action='omit'"
    hint = remedy if action == "fail" else None
    inputs = DesignInputs(frame, codings, hint, action == "exclude", action == "impute")
    inputs = inputs.replace_arguments(
        weights=weights,
        offset=offset,
        subset=subset,
        cluster=cluster,
        survey_weights=survey_weights,
        survey_strata=survey_strata,
        exposure=exposure,
    )
    design = assemble_design(inputs, response.strip_parentheses(), right)
    inputs.warn_once(find_redundant_powers(right))
    specs = (design._fixed, *(effects.columns for effects in design._random))
    factors = [label for spec in specs for label, v in spec.variables.items() if v.vector.levels]
    if label := next((label for label in inputs.contrasts if label not in factors), None):
        listing = f"; its factors are {format_items(factors) or 'none'}"
        hint = suggest_name(label, factors) or listing
        raise CmcError(f"contrasts names {label!r}, which is not a factor in the formula{hint}")
    return design
