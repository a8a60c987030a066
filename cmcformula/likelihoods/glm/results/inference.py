"""The intervals and tables of R's ``confint``, ``anova``, ``drop1`` and ``add1`` for a GLM."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from cmcformula.arguments import validate_option
from cmcformula.errors import CmcError, emit_warning
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.results.formatter import format_family_label
from cmcformula.likelihoods.glm.results.intervals import compute_profile_intervals
from cmcformula.likelihoods.interfaces.inference import (
    Columns,
    Inference,
    build_comparison_table,
    build_sequential_table,
    compute_decreases,
)
from cmcformula.numerics.linalg import Floats, find_independent_columns
from cmcformula.numerics.sparse_matrix import HybridMatrix
from cmcformula.report.formatting.anova_table import AnovaTable

if TYPE_CHECKING:
    from cmcformula.likelihoods.glm.results.fitted import GlmFitted

_TESTS = ("Chisq", "LRT", "F", "Rao", "none")
_STATISTIC_NAMES = {"Chisq": ("LRT", "scaled dev."), "Rao": ("Rao score", "scaled Rao sc.")}


class GlmInference(Inference["GlmFitted"]):
    interval_methods = ("profile", "wald")
    _sequential_suffix = ""

    @property
    def test_df(self) -> float | None:
        return self.model.statistics.df_residual if self.model.family.has_t_tests else None

    @np.errstate(invalid="ignore")
    def compute_covariance_root(self) -> Floats:
        return self.model.estimate.root * np.sqrt(self.model.estimate.dispersion)

    def compute_intervals(self, level: float, method: str) -> Floats:
        if method == "profile":
            return compute_profile_intervals(self.model, level)
        return super().compute_intervals(level, method)

    def extract_aic(self, k: float) -> float:
        """Compute ``extractAIC``: penalty `k` per coefficient, 2 per dispersion, 0 for theta."""
        family, estimate = self.model.family, self.model.estimate
        dispersion_count = family.extra_parameters * family.estimates_dispersion
        return -2 * estimate.loglik + k * estimate.rank + 2 * dispersion_count

    def validate_stepwise_support(self) -> None:
        model, family = self.model, self.model.family
        if family.quasi:
            raise CmcError(
                f"the {family.name} family has no AIC, so step cannot proceed; "
                "cmc(...).select('aic') chooses by QAIC"
            )
        is_exact = model.statistics.df_residual == 0 or not np.isfinite(model.estimate.loglik)
        if is_exact and family.estimates_dispersion:
            raise CmcError(
                "the starting model fits perfectly, so its AIC is -infinity and step cannot "
                "proceed; start from a smaller model and pass this one as scope"
            )

    def test_sequential_terms(self, test: str | None) -> AnovaTable:
        model, x = self.model, self.model.matrix.values
        test = _resolve_test(model, test, ("auto", *_TESTS, "Cp"))
        masks = [model.matrix.assign < count for count in range(len(model.design.terms) + 1)]
        # Without an intercept the null model may have no valid means, as under an inverse link.
        skipped = int(not (model.design.intercept or np.isfinite(model.null_deviance)))
        fits = [*(_refit_columns(model, x[:, mask]) for mask in masks[skipped:-1]), model.estimate]
        df, deviance = _get_residual_columns(model, fits)
        if skipped:
            df, deviance = np.r_[model.obs.n, df], np.r_[np.nan, deviance]
        table = {"Df": compute_decreases(df), "Deviance": compute_decreases(deviance).clip(0)}
        table |= {"Resid. Df": df, "Resid. Dev": deviance}
        if test == "Rao":
            pairs = zip(fits, masks[1 + skipped :], strict=False)
            scores = [_compute_score_statistic(model, fit, x[:, mask]) for fit, mask in pairs]
            table["Rao"] = np.r_[[np.nan] * (1 + skipped), scores]
        table |= _compute_nested_tests(model, table, test)
        family = f"{format_family_label(model)}, link: {model.family.link.name}"
        title = f"Analysis of Deviance Table\n\nModel: {family}"
        return build_sequential_table(title, model, table, self._sequential_suffix)

    def compare_models(self, others: Sequence[GlmFitted], test: str | None) -> AnovaTable:
        models = [self.model, *others]
        largest = min(models, key=lambda model: model.statistics.df_residual)
        test = _resolve_test(largest, test, ("auto", *_TESTS, "Cp"))
        df, deviance = _get_residual_columns(largest, [model.estimate for model in models])
        table = {"Resid. Df": df, "Resid. Dev": deviance}
        table |= {"Df": compute_decreases(df), "Deviance": compute_decreases(deviance)}
        if test == "Rao":
            table["Rao"] = np.r_[np.nan, [_compute_signed_score(*p) for p in pairwise(models)]]
        table |= _compute_nested_tests(largest, table, test)
        return build_comparison_table("Analysis of Deviance Table", models, table)

    def test_single_terms(
        self, kind: str, matrices: Iterable[Floats], test: str | None, k: float
    ) -> Columns:
        model, is_deletion = self.model, kind == "deletions"
        test, fits, scores = _resolve_test(model, test, _TESTS), [model.estimate], []
        for x in matrices:
            fits.append(_refit_columns(model, x))
            if test == "Rao":
                pair = (fits[-1], model.x) if is_deletion else (model.estimate, x)
                scores.append(_compute_score_statistic(model, *pair))
        residual_df, deviance = _get_residual_columns(model, fits)
        rank_change, scale = residual_df[0] - residual_df, model.estimate.dispersion
        df, sign = np.r_[np.nan, np.abs(rank_change[1:])], 1 if is_deletion else -1
        table, test_df = {"Df": df, "Deviance": deviance}, np.where(df > 0, df, np.nan)
        with np.errstate(all="ignore"):
            # As in R, a dispersion is re-estimated in each model for the gaussian family only.
            if model.family.name == "gaussian":
                loss_change = model.obs.n * np.log(deviance / deviance[0])
            else:
                loss_change = (deviance - deviance[0]) / scale
            if not model.family.quasi:
                table["AIC"] = self.extract_aic(k) + loss_change + k * rank_change
            if test == "F":
                larger = 0 if is_deletion else slice(None)
                decrease = np.maximum(sign * (deviance - deviance[0]), 0)
                table["F value"] = decrease / test_df / (deviance[larger] / residual_df[larger])
                table["Pr(>F)"] = special.fdtrc(test_df, residual_df[larger], table["F value"])
            elif test != "none":
                statistic = sign * loss_change[1:] if test == "Chisq" else np.array(scores) / scale
                name = _STATISTIC_NAMES[test][model.family.has_t_tests]
                table[name] = np.r_[np.nan, np.maximum(statistic, 0)]
                table["Pr(>Chi)"] = special.chdtrc(test_df, table[name])
        return table


def _refit_columns(model: GlmFitted, x: Floats) -> GlmEstimate:
    """Fit `x` to the model's rows, with any theta fixed at the model's value, as in R."""
    return fit_glm(x, model.obs, model.estimate.family)


def _get_residual_columns(model: GlmFitted, fits: Sequence[GlmEstimate]) -> tuple[Floats, Floats]:
    df = np.array([model.obs.n - fit.rank for fit in fits], dtype=float)
    return df, np.array([fit.deviance for fit in fits])


def _resolve_test(model: GlmFitted, test: str | None, options: Sequence[str]) -> str:
    test = validate_option("test", "none" if test is None else test, options)
    if test == "auto":
        return "F" if model.family.estimates_dispersion else "Chisq"
    if test == "F" and not model.family.has_t_tests:
        emit_warning(
            f"The F test is for an estimated dispersion, which the {model.family.name} family "
            "does not have; use test='Chisq', or a quasi family."
        )
    return "Chisq" if test == "LRT" else test


def _compute_score_statistic(model: GlmFitted, smaller: GlmEstimate, x: Floats) -> float:
    """Compute Rao's statistic for the columns `x` at the estimate of a `smaller` model."""
    rows = model.obs.weights > 0
    with np.errstate(all="ignore"):
        residuals = smaller.family.compute_working_values(model.obs, smaller.eta, smaller.mu)[0]
    x, weights = x[rows], smaller.working_weights[rows]
    is_estimable = find_independent_columns(HybridMatrix(x).compute_factor(weights))
    rotated = HybridMatrix(x[:, is_estimable]).factorize_regression(weights, residuals[rows])[1]
    return float(rotated @ rotated)


def _compute_signed_score(before: GlmFitted, after: GlmFitted) -> float:
    if after.statistics.df_residual > before.statistics.df_residual:
        return -_compute_signed_score(after, before)
    return _compute_score_statistic(before, before.estimate, after.x)


def _compute_nested_tests(largest: GlmFitted, table: Columns, test: str) -> Columns:
    df, scale = table["Df"], largest.estimate.dispersion
    if test == "none":
        return {}
    if test == "Cp":
        return {"Cp": table["Resid. Dev"] + 2 * scale * (largest.obs.n - table["Resid. Df"])}
    with np.errstate(all="ignore"):
        ratio = table.get("Rao", table["Deviance"]) / df / scale
        ratio[(df == 0) | (ratio < 0)] = np.nan
    chi_squared = special.chdtrc(np.abs(df), ratio * np.abs(df))
    if test != "F":
        return {"Pr(>Chi)": chi_squared}
    if not largest.family.has_t_tests:
        return {"F": ratio, "Pr(>F)": chi_squared}
    return {"F": ratio, "Pr(>F)": special.fdtrc(np.abs(df), largest.statistics.df_residual, ratio)}
