"""The likelihoods of an imputed design, and the pooled estimate of their fits."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.rows import Rows

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


@dataclass(frozen=True, kw_only=True)
class PooledEstimate(Estimate):
    """The mean coefficients, log-likelihood and deviance of the fits in `imputations`."""

    imputations: tuple[Any, ...]

    @classmethod
    def from_estimates(cls, estimates: Sequence[Estimate], names: Sequence[str] = ()) -> Any:
        """Pool `estimates`. `names` labels their coefficients in an error message."""
        coefs = np.array([estimate.coef for estimate in estimates])
        if (is_partly_aliased := np.ptp(np.isnan(coefs).view(np.int8), axis=0) > 0).any():
            columns = ", ".join(np.compress(is_partly_aliased, names)) if names else "a column"
            raise CmcError(
                f"{columns} is aliased in some imputations but not in others, as when only imputed "
                "rows fill a cell, so it cannot be pooled; merge sparse levels or drop the term"
            )
        return cls(
            coef=coefs.mean(axis=0),
            loglik=float(np.mean([estimate.loglik for estimate in estimates])),
            deviance=float(np.mean([estimate.deviance for estimate in estimates])),
            converged=all(estimate.converged for estimate in estimates),
            iterations=max(estimate.iterations for estimate in estimates),
            unbounded=any(estimate.unbounded for estimate in estimates),
            imputations=tuple(estimates),
        )

    @property
    def family(self) -> Any:
        """The negative binomial family with the median theta, which scores held-out rows."""
        return sorted(self.imputations, key=lambda e: e.theta)[len(self.imputations) // 2].family


def split_estimate(estimate: Estimate) -> list[Any]:
    """Return each imputation's estimate with the pooled coefficients, or else `estimate` alone."""
    if not isinstance(estimate, PooledEstimate):
        return [estimate]
    return [replace(each, coef=estimate.coef) for each in estimate.imputations]


def bind_imputations[L: Likelihood](likelihood: L, design: Design) -> list[L]:
    """Bind `likelihood`, which is bound to `design`, to each of ``design.imputations``.

    Imputations with the same rows share `likelihood`, and so its cached risk sets or factors.
    """
    bound = []
    for index, imputation in enumerate(design.imputations):
        other = bind_design(likelihood, imputation)
        has_same_size = np.array_equal(other.obs.weights, likelihood.obs.weights)
        if not (has_same_size and other.nobs == likelihood.nobs):
            cause = "numbers of trials or cases"
        elif other.coefficients([""], True) != likelihood.coefficients([""], True):
            cause = "categories"
        else:
            bound.append(likelihood if _has_same_rows(other.obs, likelihood.obs) else other)
            continue
        raise CmcError(
            f"the response {design.response_label} has different {cause} in data[0] and "
            f"data[{index}]; restore its missing values in every frame, which drops those rows"
        )
    return bound


def _has_same_rows(first: Rows, second: Rows) -> bool:
    pairs = ((getattr(first, f.name), getattr(second, f.name)) for f in fields(first))
    return all(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b for a, b in pairs)
