"""The design and likelihood of ``cmc(fit)``, for a Fit or a statsmodels result."""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.registry import bind_for_selection
from cmcformula.models.results.fit import Fit
lazy from cmcformula.models.from_statsmodels.translation import translate_result

_SELECTED_NOTE = (
    "The full model came from an earlier selection on these rows, for which no test or interval "
    "here accounts."
)


def bind_full_model(fit: Any, arguments: Mapping[str, Any]) -> tuple[Design, Likelihood]:
    """Return the design and likelihood of `fit`. `arguments` are the call's model arguments."""
    is_statsmodels = any(base.__module__.startswith("statsmodels.") for base in type(fit).__mro__)
    if not (isinstance(fit, Fit) or (is_statsmodels and hasattr(fit, "params"))):
        hint = "; call its fit() first" if is_statsmodels and hasattr(fit, "fit") else ""
        raise CmcError(
            "formula must be a string such as 'y ~ x + z', a Fit or a statsmodels result, not "
            f"{type(fit).__name__}{hint}"
        )
    accepted = {"formula", "functions"} if is_statsmodels else {"formula"}
    if names := [k for k, v in arguments.items() if v is not None and k not in accepted]:
        remedy = "refit it" if is_statsmodels else "use update()"
        raise CmcError(
            f"cmc(fit) takes the data and the model's options from the fit, so it has no argument "
            f"{names[0]!r}; to change them, {remedy} first"
        )
    if is_statsmodels:
        namespace = ChainMap(dict(arguments["functions"] or {}), *_get_caller_namespaces())
        design, likelihood = translate_result(fit, namespace)
    else:
        design, likelihood, provenance = fit._model.design, fit._model.likelihood, fit._provenance
        is_selected = provenance and provenance.selection_phrase and not provenance.held_out
        if (is_selected or fit.path is not None) and _SELECTED_NOTE not in design.notes:
            design = replace(design, notes=(*design.notes, _SELECTED_NOTE))
    return design, bind_for_selection(likelihood, design)


def _get_caller_namespaces() -> list[Any]:
    """Return the locals and globals of the first caller outside this package."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("cmcformula."):
        frame = frame.f_back
    return [dict(frame.f_locals), frame.f_globals] if frame else []
