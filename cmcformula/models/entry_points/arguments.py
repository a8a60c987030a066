"""The path from an entry point's arguments to a design and a likelihood that is bound to it."""

from collections.abc import Container, Iterable, Mapping
from inspect import signature
from typing import Any

from cmcformula.errors import CmcError
from cmcformula.formula import Design, build_design
from cmcformula.formula.design.incomplete import fill_placeholders
from cmcformula.formula.evaluation.rows import read_na_action
from cmcformula.imputation.imputer import ChainedImputer
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.registry import resolve_likelihood

DESIGN_PARAMETERS = tuple(signature(build_design).parameters)


def select_arguments(arguments: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in names}


def is_imputing(arguments: Mapping[str, Any]) -> bool:
    return read_na_action(arguments.get("na_action") or "omit") == "impute"


def bind_arguments(
    family: Any, arguments: dict[str, Any], parameters: Iterable[str], force_intercept: bool = False
) -> tuple[Design, Likelihood]:
    """Build a design from the DESIGN_PARAMETERS in `arguments`, and a likelihood from the others.

    ``na_action=None`` drops incomplete rows, but raises if they are the majority. `parameters`
    are the entry point's parameter names, to suggest for a misspelled argument.
    """
    options = select_arguments(arguments, arguments.keys() - DESIGN_PARAMETERS)
    design_arguments = select_arguments(arguments, DESIGN_PARAMETERS)
    if checks_missing := design_arguments.get("na_action", "omit") is None:
        design_arguments["na_action"] = "omit"
    design = build_design(**design_arguments)
    if checks_missing:
        design.validate_missing_fraction()
    if force_intercept and not design.intercept:
        design = design.update_formula(". ~ . + 1")
    design = design.declare_weight_type(options.get("weight_type"))
    imputation = {name: options.pop(name, None) for name in ("m", "seed")}
    if is_imputing(design_arguments):
        likelihood = resolve_likelihood(family, fill_placeholders(design), parameters, **options)
        design = ChainedImputer.from_arguments(design, likelihood, **imputation).build_design()
    elif names := [name for name, value in imputation.items() if value is not None]:
        raise CmcError(f"{names[0]}= applies only with na_action='impute'")
    return design, resolve_likelihood(family, design, parameters, **options)
