"""Whether the log-likelihoods of two fitted models can be compared."""

import numpy as np
import pandas as pd

from cmcformula.likelihoods.categorical.likelihood import Categorical
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.likelihoods.mixed.likelihood import Mixed
from cmcformula.likelihoods.survival.clogit.likelihood import Clogit
from cmcformula.likelihoods.survival.cox.likelihood import Cox
from cmcformula.numerics.linalg import Floats

_PROBABILITY = "the probability of a discrete response"


def describe_incomparability(first: Fitted, other: Fitted) -> str:
    """Return why the two log-likelihoods are not comparable, with a remedy; "" if they are."""
    kinds = _describe_likelihood(first), _describe_likelihood(other)
    is_reml = [getattr(model.likelihood, "reml", False) for model in (first, other)]
    if all(kinds) and kinds[0] != kinds[1]:
        return (
            f"one likelihood is {kinds[0]}, and the other is {kinds[1]}; compare their "
            "predictions with cross_validate or score_data instead"
        )
    rows = _match_rows(first, other)
    if rows is None:
        return (
            f"they were fitted to different rows ({first.obs.n:,} and {other.obs.n:,}, matched by "
            "index); drop the incomplete rows first, or use subset=, and fit all to the same ones"
        )
    a, b = rows
    responses = [_get_response(first)[a], _get_response(other)[b]]
    if any(_has_categories(model) for model in (first, other)):
        responses = [pd.factorize(y)[0] if y.ndim == 1 else y for y in responses]
    if not _is_close(*responses):
        labels = dict.fromkeys(model.design.response_label for model in (first, other))
        return (
            f"their responses have different values ({' and '.join(labels)}); fit all to one "
            "response, with a link function in place of a transformation"
        )
    if not _is_close(first.obs.weights[a], other.obs.weights[b]):
        return "they have different weights; fit all with the same weights="
    if _has_precision_weights(first) != _has_precision_weights(other) and (
        (first.obs.weights[a] != 1).any()
    ):
        return (
            "a gaussian log-likelihood reads weights as precisions, and the other reads them as "
            "frequencies, as in R; omit weights=, or repeat the rows"
        )
    if not _is_close(_get_strata(first, a), _get_strata(other, b)):
        return "they condition on different strata; fit all with the same strata()"
    if any(is_reml) and not (all(is_reml) and _has_same_fixed_part(first, other, a, b)):
        return (
            "a REML likelihood is comparable only with another that has the same fixed terms and "
            "contrasts; refit with reml=False"
        )
    return ""


def _describe_likelihood(model: Fitted) -> str:
    """Describe what the likelihood measures; "" for a user-defined class, where it is unknown."""
    match likelihood := model.likelihood:
        case Cox():
            return f"a partial likelihood with ties={likelihood.ties!r}"
        case Clogit():
            return "conditional on matched sets"
        case Categorical():
            return _PROBABILITY
        case GLM() | Mixed():
            is_discrete = not likelihood.family.estimates_dispersion
            return _PROBABILITY if is_discrete else "the density of a continuous response"
    return ""


def _match_rows(first: Fitted, other: Fitted) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the positions of corresponding rows of positive weight, or None if the rows differ."""
    a, b = (np.flatnonzero(model.obs.weights) for model in (first, other))
    if len(a) != len(b):
        return None
    left, right = first.design.index[a], other.design.index[b]
    if left.equals(right):
        return a, b
    if left.is_unique and right.is_unique and (order := right.get_indexer(left)).min() >= 0:
        return a, b[order]
    # A default index on all rows identifies none of them, as after reset_index().
    is_default = any(
        len(a) == model.design.n_input_rows and index.equals(pd.RangeIndex(len(a)))
        for model, index in ((first, left), (other, right))
    )
    return (a, b) if is_default else None


def _has_precision_weights(model: Fitted) -> bool:
    likelihood = model.likelihood
    return isinstance(likelihood, GLM | Mixed) and likelihood.family.name == "gaussian"


def _has_categories(model: Fitted) -> bool:
    return isinstance(model.likelihood, Categorical) or model.design.response_levels is not None


def _get_response(model: Fitted) -> Floats:
    return np.asarray(model.obs.y, dtype=float)


def _get_strata(model: Fitted, rows: np.ndarray) -> np.ndarray:
    strata = model.design.strata
    return np.zeros(len(rows)) if strata is None else pd.factorize(strata.codes[rows])[0]


def _has_same_fixed_part(first: Fitted, other: Fitted, a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether the model matrices are equal on rows `a` and `b`, up to column order."""
    left, right = first.matrix.values[a], other.matrix.values[b]
    probe = np.random.default_rng(0).standard_normal(len(a))
    return _is_close(np.sort(probe @ left), np.sort(probe @ right))


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-10, atol=0)
