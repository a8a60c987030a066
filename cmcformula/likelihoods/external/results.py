"""The results of a model that statsmodels fitted."""

from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import ClusterWarning, CmcError
from cmcformula.inference.covariance import Sandwich
from cmcformula.likelihoods.fitted import Components, Fitted
from cmcformula.likelihoods.interfaces.diagnostics import Diagnostics, WarningMessages
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter
from cmcformula.likelihoods.sandwich import SandwichEstimator
from cmcformula.likelihoods.wald.cluster_checks import has_few_clusters
from cmcformula.likelihoods.wald.inference import WaldInference
from cmcformula.numerics.linalg import Floats


class _ExternalCovariance(SandwichEstimator):
    """Provides statsmodels' covariance to the Wald tests of nested models."""

    def __init__(self, model: Fitted) -> None:
        self.likelihood, self._estimate, self.is_survey = model.likelihood, model.estimate, False
        groups = model.obs.groups
        self.n_clusters = model.obs.n if groups is None else len(np.unique(groups))

    def compute_test_df(self, rank: int) -> float | None:
        df, residual_df = self._estimate.test_df, self.likelihood.obs.n - self._estimate.rank
        return self.likelihood.obs.n - rank if df == residual_df else df

    def compute_sandwich(self, x: Floats, estimate: Any) -> Sandwich:
        return estimate.sandwich


class ExternalInference(WaldInference):
    _title = "Wald tests"

    @property
    def estimator(self) -> SandwichEstimator:
        return _ExternalCovariance(self.model)

    def _compute_covariance(self) -> Floats:
        return self.model.estimate.cov

    def revise_warnings(self, messages: WarningMessages) -> WarningMessages:
        count, rank = self.estimator.n_clusters, self.model.estimate.rank
        if self.model.obs.groups is not None and has_few_clusters(count, rank):
            messages[ClusterWarning] = (
                f"There are only {count} groups for {rank} coefficients, so robust errors are "
                "biased downward and selection keeps too many terms. Use fewer terms, or cluster=."
            )
        return messages

    def validate_stepwise_support(self) -> None:
        raise CmcError(f"step uses AIC, which {self.model.likelihood.name} lacks here; use cmc")

    def is_comparable_with(self, other: Fitted) -> bool:
        return bool(self.model.likelihood == other.likelihood)


class ExternalDiagnostics(Diagnostics[Fitted]):
    @property
    def residual_types(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("response",) if self.model.likelihood.mean_family else ()

    def compute_fitted_values(self) -> Floats | pd.DataFrame:
        model = self.model
        if (family := model.likelihood.mean_family) is None:
            return super().compute_fitted_values()
        eta = model.parameters.compute_linear_predictor(model.matrix.values) + model.obs.offset
        return family.link.linkinv(eta)

    def compute_residuals(self, kind: str) -> Floats | pd.DataFrame:
        return self.model.obs.y - self.compute_fitted_values()

    def to_statsmodels(self) -> Any:
        model, index = self.model, self.model.design.index
        exog = pd.DataFrame(model.matrix.values, index, list(model.matrix.names))
        endog = pd.Series(model.obs.y, index, name=model.design.response_label)
        return model.likelihood.call.fit_results(model.obs, endog, exog.loc[:, model.is_estimable])[
            0
        ]

    def _describe_nonconvergence(self, remedy: str = "") -> str:
        return "statsmodels did not converge, so the estimates may be inaccurate. Raise maxiter."


class ExternalFormatter(SummaryFormatter[Fitted]):
    def format_footer(self) -> list[str]:
        model = self.model
        groups = f" in {_ExternalCovariance(model).n_clusters:,} groups"
        line = f"{model.obs.n:,} observations{groups * (model.obs.groups is not None)}"
        return [f"{line}; fitted by {model.likelihood.name}", *self._format_dropped_rows()]


class ExternalFitted(Fitted):
    components = Components(ExternalInference, ExternalDiagnostics, ExternalFormatter)
