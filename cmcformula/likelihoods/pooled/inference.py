"""Inference by Rubin's rules, with Barnard and Rubin's t tests and the D1 test of a term."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress, pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.arguments import validate_option
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.inference.pooling import PooledTest, RubinPool
from cmcformula.inference.wald import ColumnOrdering
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.inference import (
    Columns,
    Inference,
    build_comparison_table,
    build_sequential_table,
)
from cmcformula.likelihoods.nested_models import is_nested, iterate_ordered_pairs
from cmcformula.likelihoods.sandwich import SandwichEstimator
from cmcformula.numerics.linalg import (
    Floats,
    compute_r_factor,
    solve_upper,
)
from cmcformula.report.formatting.anova_table import AnovaTable

if TYPE_CHECKING:
    from cmcformula.likelihoods.pooled.fitted import PooledFitted

_TITLE = "Pooled Wald tests (D1)"


class PooledInference(Inference["PooledFitted"]):
    """The within covariance is that of each imputation's own `Inference`, such as a sandwich."""

    interval_methods = ("t", "wald")

    @cached_property
    def _pool(self) -> RubinPool:
        models = self.model.imputations
        coefs = [model.estimate.coef[model.is_estimable] for model in models]
        roots = [model.inference.compute_covariance_root() for model in models]
        return RubinPool.from_estimates(coefs, roots)

    @cached_property
    def _complete_df(self) -> float:
        """The residual df of complete data, as in mice; with a sandwich, the df of its tests."""
        model = self.model.imputations[0]
        if not model.obs.robust:
            return max(model.statistics.df_residual, 1)
        df = model.inference.test_df
        return SandwichEstimator(model.likelihood).n_clusters - 1 if df is None else df

    @cached_property
    def _df_and_fmi(self) -> Floats:
        values = np.full((2, len(self.model.is_estimable)), np.nan)
        values[:, self.model.is_estimable] = self._pool.compute_df_and_fmi(self._complete_df)
        return values

    def _compute_covariance(self) -> Floats:
        # A multi-way covariance can be indefinite, and is then not the product of its root.
        within = np.mean([model.inference.covariance for model in self.model.imputations], axis=0)
        is_estimable, between = self.model.is_estimable, self._pool.between_root
        return within[np.ix_(is_estimable, is_estimable)] + between @ between.T

    def compute_covariance_root(self) -> Floats:
        return self._pool.compute_total_root()

    @property
    def test_df(self) -> float:
        """The minimum of the coefficients' df, which is conservative for a prediction."""
        return float(np.fmin.reduce(self._df_and_fmi[0], initial=self._complete_df))

    def compute_contrast_df(self, contrasts: Floats) -> Floats:
        """Compute the df of each row of `contrasts`, which weights the estimable coefficients."""
        return self._pool.apply_contrasts(contrasts).compute_df_and_fmi(self._complete_df)[0]

    def test_contrasts(self, contrasts: Floats) -> PooledTest:
        """Test that the linearly independent rows of `contrasts` are all 0."""
        return self._pool.apply_contrasts(contrasts).test_coefficients(self._complete_df)

    def build_coefficient_table(
        self, exponentiate: bool = False, level: float | None = None
    ) -> pd.DataFrame:
        table, (df, fmi) = super().build_coefficient_table(exponentiate, level), self._df_and_fmi
        return table.assign(
            p_value=2 * special.stdtr(df, -table["statistic"].abs()), df=df, fmi=fmi
        )

    def compute_intervals(self, level: float, method: str) -> Floats:
        if method != "t":
            return super().compute_intervals(level, method)
        half_widths = special.stdtrit(self._df_and_fmi[0], (1 + level) / 2) * self.std_errors
        return self.model.estimate.coef[:, None] + np.outer(half_widths, [-1, 1])

    def compute_information_criterion(self, penalty: float) -> float:
        """Return NaN, because each imputation's likelihood counts imputed values as data."""
        return np.nan

    def validate_stepwise_support(self) -> None:
        raise CmcError(
            "step uses AIC, which a pooled fit does not have; use cmc with the same imputations"
        )

    def test_sequential_terms(self, test: str | None) -> AnovaTable:
        model, labels = self.model, self.model.layout.term_labels
        designs = [model.design.select_terms(labels[:count]) for count in range(len(labels) + 1)]
        tests = (
            model.refit_design(larger).inference.test_submodel(smaller.build_matrix().values)
            for smaller, larger in pairwise(designs)
        )
        return build_sequential_table(_TITLE, model, _tabulate_tests(tests, test))

    def is_comparable_with(self, other: Fitted) -> bool:
        return self.model.imputations[0].inference.is_comparable_with(other.imputations[0])

    def compare_models(self, others: Sequence[PooledFitted], test: str | None) -> AnovaTable:
        models, tests = [self.model, *others], []
        for smaller, larger in iterate_ordered_pairs(models):
            pairs = zip(smaller.imputations, larger.imputations, strict=True)
            if not all(is_nested(a, b, b.likelihood) for a, b in pairs):
                raise CmcError(
                    "with imputations, anova needs nested models with the same frames, rows, "
                    "weights, offsets and groups, because it tests the coefficients that one adds"
                )
            tests.append(larger.inference.test_submodel(smaller.matrix.values))
        return build_comparison_table(_TITLE, models, _tabulate_tests(tests, test))

    def test_single_terms(
        self, kind: str, matrices: Iterable[Floats], test: str | None, k: float
    ) -> Columns:
        assert kind == "deletions", "a mean model matrix cannot be fitted; use test_additions"
        return _tabulate_tests(map(self.test_submodel, matrices), test)

    def test_additions(self, base: Design, designs: Iterable[Design], test: str | None) -> Columns:
        """Test this model within each of `designs`, as `test_single_terms` does for "additions".

        `base` is this model on the frames of `designs`, which may have been imputed again.
        """
        models, x = map(self.model.refit_design, designs), base.build_matrix().values
        return _tabulate_tests((model.inference.test_submodel(x) for model in models), test)

    def test_submodel(self, x: Floats) -> PooledTest:
        """Test the nested model whose mean model matrix is `x`."""
        model, width = self.model, x.shape[1]
        factor = model.likelihood.factor(np.hstack([x, model.matrix.values]), False)[:, :-1]
        ordering = ColumnOrdering.from_factor(factor, range(width))
        # Express the model's columns in a basis that starts with the span of `x`.
        rank = len(ordering.basis)
        factor = compute_r_factor([factor[:, ordering.basis], factor[:, width:]])[:rank]
        added = solve_upper(factor[:, :rank], factor[:, rank:])[rank - ordering.n_tested :]
        layout = list(compress(model.layout.coefficients, model.is_estimable))
        levels = list(dict.fromkeys(c.y_level for c in layout if c.column is not None))
        contrasts = np.zeros((len(levels), len(added), len(layout)))
        for index, c in enumerate(layout):
            if c.column is not None:
                contrasts[levels.index(c.y_level), :, index] = added[:, c.column]
        return self.test_contrasts(contrasts.reshape(len(levels) * len(added), len(layout)))


def _tabulate_tests(tests: Iterable[PooledTest], test: str | None) -> Columns:
    """Tabulate `tests` after a first row of NaN."""
    test = validate_option("test", test or "auto", ("auto", "Wald", "Chisq", "F", "none"))
    statistic, df, denominator, p_value = np.array([(np.nan,) * 4, *tests]).T
    if test == "Chisq":
        return {"Df": df, "Chisq": df * statistic, "Pr(>Chi)": special.chdtrc(df, df * statistic)}
    table = {"Df": df, "F": statistic}
    return table if test == "none" else table | {"Den Df": denominator, "Pr(>F)": p_value}
