"""The covariance, intervals and tests of a fitted model."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.arguments import validate_option
from cmcformula.likelihoods.estimate import Estimate, compute_covariance_root
from cmcformula.likelihoods.interfaces.component import Component
from cmcformula.likelihoods.interfaces.diagnostics import WarningMessages
from cmcformula.likelihoods.layout import build_label_columns
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.numerics.linalg import Bools, Floats
from cmcformula.report.formatting.anova_table import AnovaTable, build_anova_table

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted

type Columns = dict[str, Floats]


class Inference[M: Fitted = Any](Component[M]):
    """By default, z tests from `Likelihood.covariance` and likelihood ratio tests from refits."""

    #: The values of ``confint(method=)``, with the default first.
    interval_methods: tuple[str, ...] = ("wald",)

    @cached_property
    def covariance(self) -> Floats:
        """The covariance matrix; NaN in the rows and columns of aliased coefficients."""
        is_estimable = self.model.is_estimable
        covariance = np.full((len(is_estimable),) * 2, np.nan)
        covariance[np.ix_(is_estimable, is_estimable)] = self._compute_covariance()
        return covariance

    @cached_property
    def std_errors(self) -> Floats:
        """The standard errors; NaN for an aliased coefficient or a negative multi-way variance."""
        errors = np.full(len(self.model.is_estimable), np.nan)
        with np.errstate(invalid="ignore"):
            errors[self.model.is_estimable] = np.sqrt(self._compute_variances())
        return errors

    def _compute_covariance(self) -> Floats:
        return self.model.likelihood.covariance(self.model.matrix.values, self.model.estimate)

    def _compute_variances(self) -> Floats:
        return self.covariance.diagonal()[self.model.is_estimable]

    def compute_block(self, mask: Bools) -> Floats:
        """Compute the covariance of the estimable coefficients that `mask` selects."""
        indices = np.flatnonzero(self.model.is_estimable)[mask]
        return self.covariance[np.ix_(indices, indices)]

    def compute_covariance_root(self) -> Floats:
        """Compute a square root of the covariance of the estimable coefficients."""
        is_estimable = self.model.is_estimable
        return compute_covariance_root(self.covariance[np.ix_(is_estimable, is_estimable)])

    @property
    def test_df(self) -> float | None:
        """The degrees of freedom of the coefficients' t tests; None for z tests."""
        return None

    def build_coefficient_table(
        self, exponentiate: bool = False, level: float | None = None
    ) -> pd.DataFrame:
        """Tabulate each coefficient's Wald test and, given a `level`, its default interval."""
        coef, errors, df = self.model.estimate.coef, self.std_errors, self.test_df
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = coef / errors
        tail = special.ndtr(-abs(statistic)) if df is None else special.stdtr(df, -abs(statistic))
        transform = np.exp if exponentiate else np.positive
        limits = () if level is None else self.compute_intervals(level, self.interval_methods[0]).T
        with np.errstate(over="ignore"):
            table = {"estimate": transform(coef), "std_error": errors, "statistic": statistic}
            table["p_value"] = 2 * tail
            table.update(zip(("conf_low", "conf_high"), transform(limits), strict=False))
        return pd.DataFrame(build_label_columns(self.model.layout.coefficients) | table)

    def compute_intervals(self, level: float, method: str) -> Floats:
        """Compute each coefficient's limits: "wald" uses normal quantiles, and "t" `test_df`."""
        critical_value = compute_critical_value(level, self.test_df if method == "t" else None)
        half_widths = critical_value * self.std_errors
        return self.model.estimate.coef[:, None] + np.outer(half_widths, [-1, 1])

    def compute_displayed_intervals(self, level: float) -> Floats:
        """Compute default intervals at `level`. Callers read only displayed coefficients' rows."""
        return self.compute_intervals(level, self.interval_methods[0])

    def revise_warnings(self, messages: WarningMessages) -> WarningMessages:
        """Adapt the result of `Diagnostics.collect_warnings` to this covariance."""
        return messages

    def compute_information_criterion(self, penalty: float) -> float:
        """Compute -2 loglik plus `penalty` for each parameter."""
        return -2 * self.model.estimate.loglik + penalty * count_fitted_parameters(self.model)

    def extract_aic(self, k: float) -> float:
        """Compute R's ``extractAIC``, which `step` minimises."""
        return self.compute_information_criterion(k)

    def validate_stepwise_support(self) -> None:
        """Raise a CmcError if `step` cannot start from this model."""
        if not np.isfinite(self.extract_aic(2)):
            raise_unsupported(self.model.likelihood, "AIC", "so step cannot proceed, but cmc can")

    def test_sequential_terms(self, test: str | None) -> AnovaTable:
        """Test the terms as they are added one at a time, in the formula's order."""
        model, x, assign = self.model, self.model.matrix.values, self.model.matrix.assign
        fits = [model.likelihood.fit(x[:, assign < n]) for n in range(len(model.design.terms))]
        columns = _test_nested_fits([*fits, model.estimate], test)
        return build_sequential_table("Analysis of Deviance Table", model, columns)

    def is_comparable_with(self, other: Fitted) -> bool:
        """Return whether `compare_models` accepts the likelihood of `other`."""
        return bool(self.model.likelihood == other.likelihood and not other.obs.robust)

    def compare_models(self, others: Sequence[M], test: str | None) -> AnovaTable:
        """Apply `test` to consecutive pairs of this model and `others`, of one class and rows."""
        models = [self.model, *others]
        columns = _test_nested_fits([model.estimate for model in models], test)
        return build_comparison_table("Analysis of Deviance Table", models, columns)

    def test_single_terms(
        self, kind: str, matrices: Iterable[Floats], test: str | None, k: float
    ) -> Columns:
        """Compare the model with `matrices`, which by `kind` are "deletions" or "additions".

        The first row is the model's. `step` needs the columns "Df" and "AIC".
        """
        has_test, estimate = is_test_requested(test), self.model.estimate
        fits = [estimate, *map(self.model.likelihood.fit, matrices)]
        rank_change = np.array([fit.rank - estimate.rank for fit in fits], dtype=float)
        loss_change = np.array([2 * (estimate.loglik - fit.loglik) for fit in fits])
        df, ratio = (np.r_[np.nan, np.abs(change[1:])] for change in (rank_change, loss_change))
        table = {"Df": df, "AIC": self.extract_aic(k) + loss_change + k * rank_change}
        return table | ({"LRT": ratio, "Pr(>Chi)": compute_p_values(df, ratio)} if has_test else {})


@runtime_checkable
class SupportsContrastDf(Protocol):
    """The optional method of an `Inference` whose degrees of freedom depend on the contrast."""

    def compute_contrast_df(self, contrasts: Floats) -> Floats:
        """Compute the df of each row of `contrasts`, which weights the estimable coefficients."""


def compute_critical_value(level: float, df: float | None = None) -> float:
    """Compute the two-sided critical value of t on `df`, or of the normal if `df` is None."""
    probability = (1 + level) / 2
    return float(special.ndtri(probability) if df is None else special.stdtrit(df, probability))


def compute_p_values(df: Floats, statistic: Floats) -> Floats:
    """Compute chi-squared p-values; NaN unless `df` is positive."""
    return special.chdtrc(np.where(df > 0, df, np.nan), np.maximum(statistic, 0))


def compute_decreases(values: Floats) -> Floats:
    """Subtract each value from the previous one; the first result is NaN."""
    return np.r_[np.nan, values[:-1] - values[1:]]


def count_fitted_parameters(model: Fitted) -> int:
    return model.estimate.rank + model.likelihood.extra_parameters


def is_test_requested(test: str | None) -> bool:
    options = ("auto", "Chisq", "LRT", "none")
    return test is not None and validate_option("test", test, options) != "none"


def build_sequential_table(
    title: str, model: Fitted, columns: Columns, suffix: str = ""
) -> AnovaTable:
    heading = (
        f"{title}\n\nResponse: {model.design.response_label}\n\n"
        f"Terms added sequentially (first to last){suffix}"
    )
    return build_anova_table(columns, ["NULL", *model.layout.term_labels], heading)


def build_comparison_table(title: str, models: Sequence[Fitted], columns: Columns) -> AnovaTable:
    lines = [f"Model {number}: {model.formula_text}" for number, model in enumerate(models, 1)]
    return build_anova_table(columns, range(1, len(models) + 1), "\n".join([title, "", *lines]))


def _test_nested_fits(fits: Sequence[Estimate], test: str | None) -> Columns:
    loglik, rank = np.array([(fit.loglik, fit.rank) for fit in fits]).T
    ratio, df = 2 * np.abs(compute_decreases(loglik)), np.abs(compute_decreases(rank))
    table = {"loglik": loglik, "Chisq": ratio, "Df": df}
    return table | ({"Pr(>Chi)": compute_p_values(df, ratio)} if is_test_requested(test) else {})
