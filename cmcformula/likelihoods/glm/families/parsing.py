"""Parsing of the `family` and `link` arguments into a Family."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from cmcformula.errors import CmcError, emit_warning, suggest_spelling
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.links import LINKS, Link, make_power_link

_PROBABILITY_LINKS = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
_COUNT_LINKS = ("log", "identity", "sqrt")
_POSITIVE_LINKS = ("inverse", "identity", "log")
_LOG, _LOGIT = LINKS["log"], LINKS["logit"]

# Each family with its default link, and its supported links.
_FAMILIES = {
    family.name: (family, links)
    for family, links in (
        (Family("gaussian", LINKS["identity"], power=0.0), ("identity", "log", "inverse")),
        (Family("binomial", _LOGIT, "binomial"), _PROBABILITY_LINKS),
        (Family("poisson", _LOG), _COUNT_LINKS),
        (Family("Gamma", LINKS["inverse"], power=2.0), (*_POSITIVE_LINKS, "sqrt")),
        (Family("inverse.gaussian", LINKS["1/mu^2"], power=3.0), ("1/mu^2", *_POSITIVE_LINKS)),
        (Family("quasibinomial", _LOGIT, "binomial", quasi=True), _PROBABILITY_LINKS),
        (Family("quasipoisson", _LOG, quasi=True), _COUNT_LINKS),
        (Family("negative_binomial", _LOG, "negative_binomial"), _COUNT_LINKS),
        (Family("tweedie", _LOG, quasi=True), ("log", "identity", "sqrt", "inverse", "1/mu^2")),
    )
}
FAMILY_NAMES = tuple(_FAMILIES)
_CALL_PATTERN = re.compile(r"\s*(?:\w+::)?([^()]*?)\s*(?:\((.*)\))?\s*", re.DOTALL)
_SYNONYMS = {"normal": "gaussian", "nb": "negative_binomial", "negbin": "negative_binomial"}
_LINK_SYNONYMS = {"inversesquared": "1/mu^2", "cauchy": "cauchit", "1/mu**2": "1/mu^2"}
_FAMILY_BY_NAME = {re.sub("[._]", "", name).lower(): name for name in _FAMILIES} | _SYNONYMS
_PARAMETERS = {"tweedie": ("power", "link.power"), "negative_binomial": ("theta", "link")}
_PARAMETER_SYNONYMS = {"varpower": "power", "p": "power", "linkpower": "link.power"}


def resolve_family(family: Any, link: str | None = None) -> Family:
    """Return the Family that `family` and `link` describe.

    Parameters
    ----------
    family : str, Family or statsmodels family
        R's spelling or its snake_case form, with any arguments: ``"Gamma"``,
        ``"binomial(link='probit')"``, ``"negative_binomial"``, ``"negative.binomial(2)"``,
        ``"tweedie(1.5)"``.
    link : str, optional
        R's name for the link, if `family` does not give one.
    """
    if isinstance(family, Family):
        return family if link is None else _replace_link(family, _find_link(link))
    name, arguments = (_parse_family if isinstance(family, str) else _from_statsmodels)(family)
    resolved = _FAMILIES[name][0]
    if name == "tweedie":
        if "power" not in arguments:
            raise CmcError(
                "the tweedie family needs its variance power, as in family='tweedie(1.5)'"
            )
        if (power := _parse_number(arguments["power"], "the Tweedie power")) < 1 and power != 0:
            raise CmcError(
                f"the Tweedie power must be 0 or at least 1, not {power:g}; "
                "between 1 and 2 suits a response with exact zeros"
            )
        resolved = replace(resolved, power=power)
    if "theta" in arguments:
        if (theta := _parse_number(arguments["theta"], "theta")) <= 0:
            raise CmcError(f"theta must be positive, not {theta:g}; omit it to estimate it")
        resolved = replace(resolved, theta=theta)
    links = {_find_link(text) for text in (arguments.get("link"), link) if text is not None}
    if "link.power" in arguments:
        links.add(make_power_link(_parse_number(arguments["link.power"], "link.power")))
    if len(links) > 1:
        link_names = " and ".join(sorted(candidate.name for candidate in links))
        raise CmcError(f"the link is given twice, as {link_names}; specify only one")
    if not links and isinstance(family, str) and "var.power" in family:
        emit_warning(
            "tweedie() takes the log link here, but link.power = 1 - var.power in R's statmod; "
            "specify link.power (0 for log) to select the link explicitly"
        )
    return _replace_link(resolved, links.pop()) if links else resolved


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s._'\"-]", "", name).casefold()


def build_unknown_family_error(text: str, known: Sequence[str]) -> CmcError:
    hint = suggest_spelling(text, known) or "."
    return CmcError(f"unknown family {text!r}{hint} The families are {', '.join(known)}")


def is_unknown_family(text: str) -> bool:
    """Return whether `text` is well formed but names no GLM family."""
    call = _CALL_PATTERN.fullmatch(text)
    return call is not None and _normalize_name(call[1]) not in _FAMILY_BY_NAME


def _find_family(text: str) -> str:
    if _normalize_name(text) not in _FAMILY_BY_NAME:
        raise build_unknown_family_error(text, FAMILY_NAMES)
    return _FAMILY_BY_NAME[_normalize_name(text)]


def _find_link(text: Any) -> Link:
    if not isinstance(text, str):
        raise CmcError(f"link must be a name such as 'log' or 'probit', not {text!r}")
    name = text.strip(" '\"")
    if power := re.fullmatch(r"mu\^(.+)|power\((.+)\)", name):
        return make_power_link(_parse_number(power[1] or power[2], "the link's power"))
    link = LINKS.get(_LINK_SYNONYMS.get(_normalize_name(name), _normalize_name(name)))
    if link is None:
        hint = suggest_spelling(name, LINKS) or "."
        raise CmcError(f"unknown link {name!r}{hint} The links are {', '.join(LINKS)}")
    return link


def _replace_link(family: Family, link: Link) -> Family:
    supported = _FAMILIES[family.name][1]
    if link.name not in supported and not (family.name == "tweedie" and link.power is not None):
        raise CmcError(
            f"the {family.name} family does not take the {link.name} link; "
            f"its links are {', '.join(supported)}"
        )
    return replace(family, link=link)


def _parse_family(text: str) -> tuple[str, dict[str, Any]]:
    """Return the family's name and its arguments by name, with R's argument matching."""
    call = _CALL_PATTERN.fullmatch(text)
    if call is None:
        raise CmcError(f"cannot parse family={text!r}; use the form \"binomial(link='probit')\"")
    name = _find_family(call[1])
    parameters = _PARAMETERS.get(name, ("link",))
    arguments: dict[str, Any] = {}
    unnamed = []
    for argument in filter(str.strip, (call[2] or "").split(",")):
        key, is_named, value = argument.partition("=")
        if not is_named:
            unnamed.append(argument)
            continue
        parameter = _PARAMETER_SYNONYMS.get(_normalize_name(key), _normalize_name(key))
        if parameter not in (*parameters, "link"):
            raise CmcError(
                f"{name}() has no argument {key.strip()!r}; it takes {', '.join(parameters)}"
            )
        arguments[parameter] = value
    unassigned = [parameter for parameter in parameters if parameter not in arguments]
    if len(unnamed) > len(unassigned):
        raise CmcError(f"too many arguments in {text!r}; {name}() takes {', '.join(parameters)}")
    return name, arguments | dict(zip(unassigned, unnamed, strict=False))


def _from_statsmodels(family: Any) -> tuple[str, dict[str, Any]]:
    kind = family if isinstance(family, type) else type(family)
    if not kind.__module__.startswith("statsmodels.genmod.families"):
        raise CmcError(
            "family must be a name such as 'binomial', a statsmodels family or a Likelihood, "
            f"not {family!r}"
        )
    name = _find_family(kind.__name__)
    if family is kind:
        return name, {}
    link = family.link
    arguments = {"link": f"mu^{link.power}" if hasattr(link, "power") else type(link).__name__}
    if name == "tweedie":
        arguments["power"] = family.var_power
    if name == "negative_binomial":
        arguments["theta"] = 1 / family.alpha
    return name, arguments


def _parse_number(text: Any, name: str) -> float:
    with suppress(ValueError):
        if np.isfinite(value := float(text)):
            return value
    raise CmcError(f"{name} must be a finite number, not {str(text).strip()!r}")
