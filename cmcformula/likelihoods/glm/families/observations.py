"""A GLM's response in standard form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.likelihoods.rows import Mask, Rows
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class Observations(Rows):
    """A binomial `y` is a proportion and its `weights` include the number of trials. `trials` is
    successes plus failures for a ``cbind`` response, and 1 otherwise."""

    trials: Floats


def convert_to_proportions(rows: Rows, levels: Sequence[str] | None, label: str) -> Observations:
    """Convert a binary, factor, proportion or ``cbind`` response to proportions and weights."""
    response, weights, offset = rows.y, rows.weights, rows.offset
    if response.ndim == 2:
        requirement = "cbind(successes, failures) cannot contain negative counts"
        remedy = "the second column is the failures: write cbind(s, n - s), with s <= n"
        validate_response_range(response < 0, response, label, requirement, remedy)
        trials = response.sum(axis=1)
        y = response[:, 0] / np.where(trials > 0, trials, 1)
        return Observations(y, weights * trials, offset, trials)
    if levels is not None and len(levels) > 2:
        # As in R, every level but the first is a success; MASS's examples rely on this.
        response = np.minimum(response, 1)
    y = np.where((weights > 0) | ((response >= 0) & (response <= 1)), response, 0)
    requirement = "a binomial response must lie between 0 and 1"
    remedy = "recode it, as in I(y == 2) or factor(y), or write counts as "
    remedy += "cbind(successes, failures)"
    validate_response_range((y < 0) | (y > 1), y, label, requirement, remedy)
    return Observations(y, weights, offset, np.ones(len(y)))


def validate_response_range(
    is_invalid: Mask, values: Floats, label: str, requirement: str, remedy: str
) -> None:
    """Raise CmcError if any value of the response `label` is invalid."""
    if is_invalid.any():
        count, first = int(is_invalid.sum()), values[is_invalid][0]
        subject = f"1 value of {label} is" if count == 1 else f"{count} values of {label} are"
        raise CmcError(f"{requirement}, but {subject} out of range (first: {first:g}); {remedy}")
