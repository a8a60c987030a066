"""The interface of a model class, on arrays. `interfaces/` has the objects that it creates.

A matrix `x` holds a model's columns as its formula codes them, with the intercept first. A class
with no intercept, or with thresholds instead of one, gives that column no coefficient.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.likelihoods.estimate import Coefficient, Estimate
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.fold_scorer import FoldScorer
from cmcformula.likelihoods.interfaces.prediction_model import PredictionModel
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.messages import describe_model
from cmcformula.likelihoods.rounded_copies import project_rounded_copies
from cmcformula.likelihoods.rows import Rows
from cmcformula.numerics.linalg import Floats, compute_r_factor
from cmcformula.report.formatting.wording import Wording


@dataclass(frozen=True)
class Likelihood[R: Rows = Any, E: Estimate = Any](ABC):
    """A model class with its options and, once it is bound to a design, its rows `obs`.

    A subclass must define `name`, `fit` and `covariance`. Every other member has a default that is
    valid for any likelihood. Options such as ``ties`` are dataclass fields: callers pass them by
    keyword, and ``__post_init__`` validates them. Binding other rows creates a new instance, so
    cached properties stay valid.
    """

    #: The supported `Design.features`, such as "strata". Any other raises CmcError.
    takes: ClassVar[frozenset[str]] = frozenset()
    #: Whether a column that is dependent within rounding error is aliased, as in lm but not glm.
    aliases_rounded_copies: ClassVar[bool] = False

    #: The result of `rows`, or None if the likelihood is not bound to a design.
    obs: R = field(default=None, kw_only=True, compare=False, repr=False)  # type: ignore[assignment]

    @property
    @abstractmethod
    def name(self) -> str:
        """The name of the model class in messages."""

    @abstractmethod
    def fit(self, x: Floats, start: Floats | None = None) -> E:
        """Maximize the likelihood of the columns `x`, which may be aliased. It must not warn."""

    @abstractmethod
    def covariance(self, x: Floats, estimate: E) -> Floats:
        """Compute the covariance of the coefficients that are not NaN."""

    @property
    def family_argument(self) -> Any:
        """The value of `Fit.family`: a family= argument for this class, without its rows."""
        return replace(self, obs=None)  # type: ignore[arg-type]

    @property
    def wording(self) -> Wording:
        """The `Wording` that names this model class in summaries, plots and printed calls."""
        return Wording(model=describe_model(self))

    def rows(self, design: Design) -> R:
        """Return the response, weights and offset, or raise CmcError for an invalid response."""
        if design.response.ndim > 1 or design.response_levels not in (None, ("FALSE", "TRUE")):
            raise CmcError(
                f"{describe_model(self)} needs one column of numbers as its response, which "
                f"{design.response_label} is not"
            )
        return Rows(design.response, design.weights, design.offset)  # type: ignore[return-value]

    @property
    def nobs(self) -> float:
        """The number of observations, as R counts them."""
        return self.obs.n

    @property
    def extra_parameters(self) -> int:
        """The number of parameters in AIC besides the coefficients, such as variances."""
        return 0

    def coefficients(self, columns: Sequence[str], intercept: bool) -> list[Coefficient]:
        """Return the coefficients of a model with the named `columns`, in R's order."""
        return [Coefficient(name, index) for index, name in enumerate(columns)]

    def factor(self, x: Floats, intercept: bool) -> Floats:
        """Compute the QR factor R that determines ranks. `x` has no intercept column.

        The columns of R are any intercept, those of `x`, and one that the class defines, such as
        the response. A class that absorbs strata first centres `x` within them.
        """
        ones = np.ones((len(x), int(intercept)))
        return compute_r_factor([ones, x, self._build_response_column()], self.obs.weights)

    def project_rounded_copies(self, x: Floats, intercept: bool) -> Floats:
        """Return `x` with each rounded copy made exactly dependent, if the class aliases those.

        `x` may include the intercept column.
        """
        if not self.aliases_rounded_copies:
            return x
        strata = np.zeros(len(x), np.intp) if intercept else None
        return project_rounded_copies(x, self.obs.weights > 0, strata)

    def _build_response_column(self) -> Floats:
        return np.zeros(len(self.obs.weights))

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        """Return the loss that a selection minimises on these rows.

        `design` (None in a simulation) and the terms in `keep` let a class choose a `Solver`.
        """
        return SelectionLoss(self)

    @property
    def has_one_maximum(self) -> bool:
        """Whether every converged fit is the global maximum of its model.

        If not, a fit does not bound its submodels, so the default search fits every admissible
        model. A class with a concave log-likelihood sets ``has_one_maximum = True`` to prune.
        """
        return False

    def make_fold_scorer(self) -> FoldScorer:
        """Return the object that resampling and cross-validation use for these rows."""
        return FoldScorer(self)

    def compute_extras(self, x: Floats, estimate: E) -> Mapping[str, Any]:
        """Compute the `Parameters.extras`: what prediction needs besides the coefficients."""
        return {}

    def make_prediction_model(self) -> PredictionModel:
        """Return the object that computes predictions, which must not refer to `obs`."""
        if hasattr(self, "predict"):
            raise CmcError(
                f"{type(self).__name__}.predict would never be called; define it on a subclass of "
                "PredictionModel, and return that from make_prediction_model()"
            )
        return PredictionModel(self.name)

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: E) -> Fitted:
        """Return the results object for `estimate`, the fit to the model `matrix` of `design`."""
        return Fitted(self, design, matrix, estimate)
