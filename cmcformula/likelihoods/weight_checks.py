"""Detection of sampling weights that a selection would read as counts of cases."""

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError, CmcWarning, ResponseWarning
from cmcformula.likelihoods.cases import get_frequency_weights
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import is_whole
from cmcformula.likelihoods.sandwich import SupportsScores
from cmcformula.numerics.linalg import Floats

# Bounds on the mean of non-integer weights, which multiplies every likelihood ratio.
_MAX_MEAN_RATIO, _MAX_MEAN_DEVIATION_WITHOUT_WARNING = 2.0, 0.1
# Integer weights whose mean is below this threshold are always treated as frequency weights.
_MIN_SAMPLING_MEAN = 20
_MIN_CONSTANT_PATTERNS, _MIN_CONSTANT_FRACTION = 15, 0.5
# A table may have unused variables, so only a large one with large weights gets a warning.
_MAX_ROWS_PER_CELL, _MIN_SURVEY_ROW_COUNT, _MIN_SURVEY_MEAN = 10, 200, 100


def validate_frequency_weights(
    likelihood: Likelihood, x: Floats, is_declared: bool
) -> tuple[CmcWarning, ...]:
    """Raise if the weights cannot be counts of cases; return a warning if they may not be.

    If `is_declared`, the caller specified their type, as with freq_weights=, and nothing is raised.
    """
    if (frequencies := get_frequency_weights(likelihood)) is None:
        return ()
    rows, has_scores = np.flatnonzero(frequencies), isinstance(likelihood, SupportsScores)
    weights = frequencies[rows]
    mean, cause = float(weights.mean()), ""
    if not is_whole(weights):
        if abs(mean - 1) > _MAX_MEAN_DEVIATION_WITHOUT_WARNING or has_scores:
            cause = "they are not whole numbers"
        is_error = not 1 / _MAX_MEAN_RATIO <= mean <= _MAX_MEAN_RATIO
    elif mean >= _MIN_SAMPLING_MEAN and not is_declared:
        table = pd.DataFrame(
            {"pattern": _hash_rows(x[rows]), "response": _hash_rows(likelihood.obs.y[rows])}
        ).assign(weight=weights)
        if is_error := _has_constant_responses(table):
            cause = "cases with equal predictors mostly have equal responses"
        elif (
            mean >= _MIN_SURVEY_MEAN
            and len(rows) >= _MIN_SURVEY_ROW_COUNT
            and len(rows) > _MAX_ROWS_PER_CELL * table.groupby(["pattern", "response"]).ngroups
        ):
            cause = "many rows have the same predictors and response, unlike in a frequency table"
    if not cause:
        return ()
    remedy = "pass them as survey_weights=" if has_scores else "rescale them to a mean of 1"
    message = (
        f"The weights have mean {mean:.4g} and are taken as counts of cases, but {cause}. Their "
        "scale multiplies every likelihood ratio, and so changes the selection. If they are "
        f"sampling or inverse-probability weights, {remedy}."
    )
    if is_error and not is_declared:
        raise CmcError(f"{message} If they are counts, pass them as freq_weights=.")
    return (ResponseWarning(message),)


def _hash_rows(values: Floats) -> np.ndarray:
    table = pd.DataFrame(np.column_stack([np.zeros(len(values)), values]))
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def _has_constant_responses(table: pd.DataFrame) -> bool:
    """Return whether most cases are in large covariate patterns that have only one response.

    Independent cases with equal predictors vary in their response. The modal response is excluded,
    because a pattern without events is normal if events are rare.
    """
    patterns = table.groupby("pattern")
    is_constant = patterns["response"].transform("nunique") == 1
    is_constant &= patterns["weight"].transform("sum") >= _MIN_SAMPLING_MEAN / 2
    is_minority = table["response"] != table.groupby("response")["weight"].sum().idxmax()
    constant = table[is_constant & is_minority]
    return bool(
        constant["pattern"].nunique() >= _MIN_CONSTANT_PATTERNS
        and constant["weight"].sum() > _MIN_CONSTANT_FRACTION * table["weight"][is_minority].sum()
    )
