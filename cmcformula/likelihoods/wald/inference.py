"""Inference from a sandwich covariance: Wald tests replace every likelihood ratio test."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy import special

from cmcformula.arguments import validate_option
from cmcformula.errors import ClusterWarning, CmcError, DispersionWarning, ResponseWarning
from cmcformula.inference.covariance import Sandwich
from cmcformula.likelihoods.categorical.rows import CategoryRows
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.diagnostics import WarningMessages
from cmcformula.likelihoods.interfaces.inference import Columns
from cmcformula.likelihoods.interfaces.solver import Solver
from cmcformula.likelihoods.nested_models import NestedPairInference, is_nested
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.sandwich import SandwichEstimator
from cmcformula.likelihoods.wald.cluster_checks import ClusterChecks
from cmcformula.numerics.linalg import Floats, find_independent_columns


class WaldInference(NestedPairInference[Fitted]):
    """The `Inference` of a model with robust errors. A subclass may absorb some terms."""

    absorbed_terms: tuple[int, ...] = ()
    _title = "Robust Wald tests"

    @cached_property
    def estimator(self) -> SandwichEstimator:
        return SandwichEstimator(self.model.likelihood)

    @cached_property
    def _sandwich(self) -> Sandwich:
        return self.estimator.compute_sandwich(self.model.matrix.values, self.model.estimate)

    def get_solver_columns(self) -> tuple[Solver, Floats, Codes]:
        """Return the solver, the columns that it fits, and their term indices."""
        return Solver(self.model.likelihood), self.model.matrix.values, self.model.matrix.assign

    def compute_block(self, mask: Mask | slice = slice(None)) -> Floats:
        """Compute the covariance of the estimable coefficients that `mask` selects."""
        return self._sandwich.covariance[mask][:, mask]

    def _compute_covariance(self) -> Floats:
        return self.compute_block()

    def compute_covariance_root(self) -> Floats:
        return self._sandwich.root

    @property
    def test_df(self) -> float | None:
        return self.estimator.compute_test_df(
            self.model.statistics.size + self.model.design.intercept
        )

    def compute_intervals(self, level: float, method: str) -> Floats:
        """Compute intervals that agree with the tests: t on `test_df`, if that is set."""
        return super().compute_intervals(level, "t")

    def revise_warnings(self, messages: WarningMessages) -> WarningMessages:
        # A sandwich is valid for any variance, so overdispersion and non-integer responses are
        # harmless. The coding of a response with over two levels, or empty ones, still warns.
        messages[DispersionWarning] = ""
        is_categorical = isinstance(self.model.obs, CategoryRows)
        if len(self.model.design.response_levels or ()) <= 2 and not is_categorical:
            messages[ResponseWarning] = ""
        return messages | {ClusterWarning: " ".join(ClusterChecks(self.model).iterate_problems())}

    def compute_information_criterion(self, penalty: float) -> float:
        """Return NaN for a survey, whose weighted likelihood is only a pseudo-likelihood."""
        is_survey = self.estimator.is_survey
        return np.nan if is_survey else super().compute_information_criterion(penalty)

    def validate_stepwise_support(self) -> None:
        raise CmcError(
            "step uses AIC, which assumes independent rows and a correct variance function; use "
            "cmc with the same cluster=, robust= or survey_weights="
        )

    def is_comparable_with(self, other: Fitted) -> bool:
        spec = other.obs.robust
        has_same_errors = spec and spec.is_survey == self.estimator.is_survey
        return bool(has_same_errors and self.model.likelihood == other.likelihood)

    def _validate_nesting(self, smaller: Fitted, larger: Fitted) -> None:
        first, second = (getattr(m.obs.survey_strata, "codes", ()) for m in (smaller, larger))
        if not (
            np.array_equal(first, second) and is_nested(smaller, larger, self.model.likelihood)
        ):
            raise CmcError(
                "with robust errors, anova needs nested models with the same rows, weights, "
                "offsets, clusters and strata, because it tests the coefficients that one adds"
            )

    def _compute_rank(self, x: Floats) -> int:
        return int(find_independent_columns(self.model.likelihood.factor(x, False)[:, :-1]).sum())

    def _test_pairs(self, pairs: Iterable[Sequence[Floats]], test: str | None) -> Columns:
        test = validate_option("test", test or "auto", ("auto", "Wald", "Chisq", "F", "none"))
        estimator, solver = self.estimator, Solver(self.model.likelihood)
        rows: list[tuple[float, ...]] = [(np.nan,) * 3]
        for smaller, larger in pairs:
            test_df = estimator.compute_test_df(self._compute_rank(larger))
            test_df = estimator.n_clusters - 1 if test_df is None else test_df
            rows.append((*estimator.test_nested_models(smaller, larger, solver), test_df))
        df, wald, residual_df = np.array(rows, dtype=float).T
        if test == "Chisq" or (test != "F" and self.test_df is None):
            table = {"Df": df, "Chisq": wald, "Pr(>Chi)": special.chdtrc(df, wald)}
        else:
            table = {"Df": df, "F": wald / df, "Pr(>F)": special.fdtrc(df, residual_df, wald / df)}
        return dict(list(table.items())[:2]) if test == "none" else table
