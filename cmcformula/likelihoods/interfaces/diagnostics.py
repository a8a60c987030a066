"""The residuals, influence measures and warnings of a fitted model."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cmcformula.errors import (
    AliasingWarning,
    BoundaryWarning,
    CmcError,
    CmcWarning,
    ConvergenceWarning,
    ResponseWarning,
    SeparationWarning,
)
from cmcformula.inference.assumptions import AssumptionTest
from cmcformula.likelihoods.interfaces.component import Component
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted

type WarningMessages = dict[type[CmcWarning], str]


class Diagnostics[M: Fitted = Any](Component[M]):
    """By default, warnings of aliasing, separation and non-convergence, and no residuals.

    A per-row result is an array with a value for each row in use, or an indexed DataFrame.
    """

    #: The values of ``residuals(type=)``, with the default first.
    residual_types: tuple[str, ...] = ()
    #: The caption of `plot_diagnostics` in a report; "" if there is no such plot.
    caption = ""

    def compute_fitted_values(self) -> Floats | pd.DataFrame:
        """Compute the values of `Fit.fitted`."""
        raise_unsupported(self.model.likelihood, "fitted", "use predict")

    def compute_residuals(self, kind: str) -> Floats | pd.DataFrame:
        """Compute residuals of one of the `residual_types`."""
        raise_unsupported(self.model.likelihood, "a residual")

    def draw_quantile_residuals(self, rng: np.random.Generator) -> Floats:
        """Draw ``residuals("quantile")``, if that is one of the `residual_types`."""
        raise_unsupported(self.model.likelihood, "a quantile residual")

    def iterate_responses(self, rng: np.random.Generator) -> Iterator[Any]:
        """Return an endless iterator of responses drawn from the fit, for `Fit.simulate`."""
        remedy = "it does not specify the distribution of the response"
        raise_unsupported(self.model.likelihood, "simulate", remedy)

    def run_assumption_tests(self) -> list[AssumptionTest]:
        """Compute the rows of `Fit.check_assumptions`."""
        return []

    def compute_influence(self) -> Mapping[str, Floats]:
        """Compute the columns that `Fit.augment` adds besides the predictions."""
        return {}

    def plot_diagnostics(self, axes: Any) -> Any:
        """Draw ``plot("diagnostics")`` on the matplotlib `axes`."""
        remedy = "try plot('coefficients')"
        raise_unsupported(self.model.likelihood, "the plot of diagnostics", remedy)

    def to_statsmodels(self) -> Any:
        """Return the equivalent statsmodels results object."""
        raise_unsupported(self.model.likelihood, "to_statsmodels")

    def collect_warnings(self) -> WarningMessages:
        """Collect a message for each warning category, in order. Empty ones are not emitted."""
        model, estimate = self.model, self.model.estimate
        return {
            ResponseWarning: "",
            AliasingWarning: "" if model.is_estimable.all() else self._describe_aliasing(),
            SeparationWarning: self._describe_separation() if estimate.unbounded else "",
            BoundaryWarning: "",
            ConvergenceWarning: "" if estimate.converged else self._describe_nonconvergence(),
        }

    def _describe_aliasing(self) -> str:
        return describe_aliasing(self.model.layout.format_columns(~self.model.is_estimable))

    def _describe_separation(self) -> str:
        return (
            "Some coefficients are infinite, so their printed values and Wald tests are "
            "invalid. Likelihood ratios remain valid. Merge sparse levels or drop terms."
        )

    def _describe_nonconvergence(self, remedy: str = "Check for outliers.") -> str:
        return (
            f"The fit did not converge in {self.model.estimate.iterations} iterations, so the "
            f"estimates may not maximise the likelihood. {remedy}"
        )


def validate_unit_frequencies(frequencies: Floats) -> None:
    """Raise CmcError if a row represents several cases, whose responses would differ."""
    if not np.isin(frequencies, (0, 1)).all():
        raise CmcError(
            "simulate draws one response for each row, but the weights count cases; refit with a "
            "row for each case, as in data.loc[data.index.repeat(weights)]"
        )


def describe_aliasing(names: str, subject: str = "Each") -> str:
    return (
        f"Aliased columns: {names}. {subject} is a linear combination of earlier columns, so its "
        "coefficient is not defined (NaN) and the fit is the same without it."
    )


def describe_infinite_coefficients(cause: str, statistic: str = "deviance") -> str:
    return (
        f"{cause} Some coefficients are infinite, so their printed values and Wald tests are "
        f"invalid. The {statistic} is its limiting value, and likelihood ratios remain valid. "
        "Merge sparse levels or drop the terms if you need finite estimates."
    )
