"""The package's exception and warning classes, and spelling suggestions for their messages."""

import inspect
import warnings
from collections.abc import Iterable
from difflib import get_close_matches

_MIN_MISSPELLING_LENGTH = 4
# Link, criterion and function names in other software at edit distance 1 from a supported name.
_VALID_NAMES_ELSEWHERE = frozenset(
    ("logc", "logb", "aicu", "aic3", "aicb", "bicc", "bicq", "bicg", "atan2",
     "exp2", "sinc", "poly2", "cut2", "starts")
)  # fmt: skip


class CmcError(ValueError):
    """Invalid input. The message names the cause and the remedy."""


class CmcWarning(UserWarning):
    """The base class of warnings: a result was computed, but should be checked."""


class ResponseWarning(CmcWarning):
    """The response deviates from what the model class expects."""


class AliasingWarning(CmcWarning):
    """Some columns are linear combinations of others."""


class SeparationWarning(CmcWarning):
    """Some coefficients are infinite."""


class BoundaryWarning(CmcWarning):
    """The maximum lies on the boundary of the parameter space."""


class ConvergenceWarning(CmcWarning):
    """A fit did not converge."""


class PerfectFitWarning(CmcWarning):
    """The residual variance is zero."""


class DispersionWarning(CmcWarning):
    """The response is overdispersed or underdispersed for the model class."""


class LostLevelWarning(CmcWarning):
    """A factor level is absent from the rows that a model was fitted to."""


class ClusterWarning(CmcWarning):
    """There are too few clusters for reliable robust standard errors."""


class DisclosureWarning(CmcWarning):
    """A saved model omits values that predictions use, to avoid disclosing the training data."""


class UnprovenWarning(CmcWarning):
    """A search did not prove optimality."""


class TimeLimitWarning(UnprovenWarning):
    """A search stopped at its time limit."""


class ResamplingWarning(CmcWarning):
    """Some resamples, folds or simulated data sets gave no usable selection."""


def get_unproven_category(timed_out: bool) -> type[UnprovenWarning]:
    """Return the warning category for a search that did not prove optimality."""
    return TimeLimitWarning if timed_out else UnprovenWarning


def emit_warning(message: str, category: type[CmcWarning] = CmcWarning) -> None:
    """Issue a warning, with the stacklevel of the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("cmcformula."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a message suffix that suggests the closest `known` name, or "" if none is close.

    This is for user-defined names, such as columns. For this package's, use `suggest_spelling`.
    """
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return f"; did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def suggest_spelling(name: str, known: Iterable[str]) -> str:
    """Call `suggest_name` with only the `known` names at edit distance 1 from `name`.

    A looser match often denotes a different model, as with loglog and cloglog.
    """
    name = name.casefold()
    if len(name) < _MIN_MISSPELLING_LENGTH or name in _VALID_NAMES_ELSEWHERE:
        return ""
    return suggest_name(name, (k for k in known if _is_one_edit_apart(name, k.casefold())))


def _is_one_edit_apart(first: str, second: str) -> bool:
    """Return whether one insertion, deletion, substitution or transposition after the first
    character makes the strings equal."""
    prefix = next((i for i, c in enumerate(first) if second[i : i + 1] != c), len(first))
    first, second = first[prefix:], second[prefix:]
    is_transposed = first[:2] == second[:2][::-1] and first[2:] == second[2:]
    is_edited = first[1:] in (second, second[1:]) or first == second[1:]
    return prefix > 0 and (is_transposed or is_edited)
