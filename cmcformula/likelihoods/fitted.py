"""One fitted model: its design and estimate, and the components that report on it."""

import copy
from collections.abc import Callable
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cmcformula.errors import CmcWarning
from cmcformula.formula import Design, ModelMatrix
from cmcformula.likelihoods.estimate import Estimate, Parameters
from cmcformula.likelihoods.interfaces.diagnostics import Diagnostics
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter
from cmcformula.likelihoods.interfaces.inference import Inference
from cmcformula.likelihoods.layout import CoefficientLayout

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


class Components(NamedTuple):
    """The classes that report on a `Fitted`. Each is called with the model as its argument."""

    inference: Callable[[Any], Inference] = Inference
    diagnostics: Callable[[Any], Diagnostics] = Diagnostics
    formatter: Callable[[Any], SummaryFormatter] = SummaryFormatter


class FitStatistics(NamedTuple):
    """The values of the `Fit` attributes with the same names."""

    size: int
    df_residual: Any
    df_null: Any
    dispersion: float = 1.0
    theta: float | None = None


class Fitted[L: Likelihood = Any, E: Estimate = Any]:
    """The `estimate` of a bound `likelihood` on the model `matrix` of a `design`.

    The defaults suit any likelihood. `Likelihood.make_fitted` may return a subclass.
    """

    #: The classes of `inference`, `diagnostics` and `formatter`.
    components = Components()
    #: The names of the methods and attributes of a subclass that `Fit` exposes, such as "ranef".
    extensions: tuple[str, ...] = ()
    #: If the model is pooled, the fit to each imputation.
    imputations: tuple[Fitted, ...] = ()

    def __init__(self, likelihood: L, design: Design, matrix: ModelMatrix, estimate: E) -> None:
        self.likelihood = likelihood  #: The bound `Likelihood`.
        self.obs = likelihood.obs  #: The response, weights and offset.
        self.design = design  #: The terms and rows of the formula.
        self.matrix = matrix  #: The model matrix, with its column names and term indices.
        self.estimate = estimate  #: The result of `Likelihood.fit`.
        self.is_estimable = ~np.isnan(estimate.coef)  #: The mask of non-aliased coefficients.
        self.formula_text = design.formula  #: The formula in printouts.
        coefficients = likelihood.coefficients(matrix.names, design.intercept)
        #: The names and terms of the coefficients.
        self.layout = CoefficientLayout(coefficients, design.terms, matrix.assign)
        self._component_caches: dict[type, dict[str, Any]] = {}

    @property
    def inference(self) -> Inference:
        """The covariance, intervals and tests."""
        return self.components.inference(self)

    @property
    def diagnostics(self) -> Diagnostics:
        """The residuals, influence measures and warnings."""
        return self.components.diagnostics(self)

    @property
    def formatter(self) -> SummaryFormatter:
        """The `SummaryFormatter` that formats this model's printed output."""
        return self.components.formatter(self)

    @cached_property
    def statistics(self) -> FitStatistics:
        """The model size, degrees of freedom and dispersion."""
        is_term, nobs = self.layout.is_term_coefficient, self.likelihood.nobs
        slopes = compress(self.layout.coefficients, is_term & self.is_estimable)
        size = len({coefficient.column for coefficient in slopes})
        return FitStatistics(size, nobs - self.estimate.rank, nobs - int((~is_term).sum()))

    @cached_property
    def null_deviance(self) -> float:
        """The deviance of the model with no terms."""
        return self.likelihood.fit(self.matrix.values[:, : self.design.intercept]).deviance

    @cached_property
    def parameters(self) -> Parameters:
        """The `Parameters` from which `PredictionModel.predict` computes predictions."""
        extras = self.likelihood.compute_extras(self.matrix.values, self.estimate)
        if self.obs.robust and "df" in extras:  # for the intervals of lm's predictions
            extras = {**extras, "df": self.inference.test_df}
        root = self.inference.compute_covariance_root()
        return Parameters(self.layout.coefficients, self.estimate.coef, root, extras)

    @cached_property
    def warnings(self) -> tuple[CmcWarning, ...]:
        """A `CmcWarning` for each non-empty message of `Diagnostics.collect_warnings`."""
        messages = self.inference.revise_warnings(self.diagnostics.collect_warnings())
        return tuple(category(message) for category, message in messages.items() if message)


def attach_data(model: Fitted, data: Any) -> Fitted:
    """Return a copy of `model` whose new terms can use all the columns of `data`, if given."""
    if data is not None:
        model = copy.copy(model)
        model.design = model.design.attach_data(data)
    return model


def collect_extension_names(base: type[Fitted] = Fitted) -> set[str]:
    """Collect the `extensions` of `base` and of all its subclasses."""
    return set(base.extensions).union(*map(collect_extension_names, base.__subclasses__()))
