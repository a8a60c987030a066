"""Intervals and tests for a chosen model that account for its selection."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cmcformula.criteria import CMC, Criterion
from cmcformula.errors import CmcError
from cmcformula.inference.selective import TruncatedEstimates, compute_log_tail, compute_radius
from cmcformula.inference.wald import solve_covariance
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.infinite_coefficients import find_infinite_coefficients
from cmcformula.likelihoods.interfaces.inference import SupportsContrastDf
from cmcformula.likelihoods.layout import build_label_columns
from cmcformula.likelihoods.quadratic import LossQuadratic
from cmcformula.numerics.linalg import Bools, Floats, Ints
from cmcformula.selection import Selector
from cmcformula.selection.rivals import Rivals

_COLUMNS = ("estimate", "std_error", "p_value", "conf_low", "conf_high")
# A kept factor with more coefficients has no test, since their covariance would be too large.
_MAX_TESTED_COEFFICIENTS = 500
# A correlation matrix with a smaller eigenvalue has no Wald statistic.
_SINGULAR_TOLERANCE = 1e-13
_HOLDOUT_REMEDY = "holdout=0.5 selects on half of the rows, and gives intervals from the others."


class AdjustedInference:
    """The hybrid intervals and p-values of `model`, the choice of `size` by `criterion`.

    Unless `is_adjusted`, as for a model fitted to held-out rows, all results are the ordinary ones.
    So are those of `ordinary_terms`. A result that is unavailable is NaN, and `note` says why.
    """

    def __init__(
        self,
        selector: Selector,
        criterion: Criterion,
        size: int,
        model: Fitted,
        is_adjusted: bool = True,
        ordinary_terms: Sequence[str] = (),
    ) -> None:
        self._selector, self._criterion, self._size = selector, criterion, size
        self.model, self.is_adjusted, self.ordinary_terms = model, is_adjusted, ordinary_terms
        self._is_ordinary = self._find_coefficients(ordinary_terms) | (not is_adjusted)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_approximation"}

    def replace_model(self, model: Fitted) -> AdjustedInference:
        """Return the inference for `model`, a fit of the same terms in another coding."""
        selection = self._selector, self._criterion, self._size
        return AdjustedInference(*selection, model, self.is_adjusted, self.ordinary_terms)

    def _find_coefficients(self, terms: Sequence[str]) -> Bools:
        layout = self.model.layout
        is_listed = [label in terms for label in layout.term_labels]
        return np.array([*is_listed, False])[layout.term_indices]

    @cached_property
    def _approximation(self) -> tuple[LossQuadratic, Rivals] | str:
        """The quadratic loss and the rivals, or the reason that there are none."""
        selector, estimate = self._selector, self.model.estimate
        dimensions = selector.dimensions
        if reason := CMC().get_unavailable_reason(dimensions):
            return reason
        if dimensions.scale.is_perfect_fit:
            return "the full model fits perfectly"
        if not estimate.converged or getattr(estimate, "on_boundary", False):
            return "the chosen model has no interior maximum that could be found"
        if not self._is_finite.any():
            return "the chosen model has no finite coefficient"
        try:
            quadratic = selector.approximate_loss(self.model, self._size)
            return quadratic, Rivals(selector, self._criterion, self._size, quadratic)
        except (CmcError, np.linalg.LinAlgError) as error:
            return str(error)

    @cached_property
    def _is_finite(self) -> Bools:
        return self.model.is_estimable & ~find_infinite_coefficients(self.model)

    @property
    def unavailable_reason(self) -> str:
        """Why no coefficient has an adjusted interval; "" if some do, or if none is needed."""
        is_needed = not self._is_ordinary.all()
        return self._approximation if is_needed and isinstance(self._approximation, str) else ""

    @property
    def missing_note(self) -> str:
        """Why some intervals are missing and what to use instead, or ""."""
        # A holdout is no remedy if every coefficient is infinite.
        if (reason := self.unavailable_reason) and self._is_finite.any():
            return f"There are no adjusted intervals or p-values: {reason}. {_HOLDOUT_REMEDY}"
        is_infinite = self.model.is_estimable & ~self._is_finite & ~self._is_ordinary
        if not (is_infinite := is_infinite & self.model.layout.is_displayed).any():
            return ""
        names = self.model.layout.format_columns(is_infinite)
        return (
            f"Separation leaves no adjusted interval for {names}. Merge sparse levels, or use the "
            "fit's confint(), which ignores the selection."
        )

    @property
    def note(self) -> str:
        """The footer of a table of these results."""
        if not self.is_adjusted:
            return "Intervals and p-values come from the observations held out of the selection."
        exception = f", except those of {', '.join(self.ordinary_terms)}" * bool(
            self.ordinary_terms
        )
        method = f"Intervals and p-values account for the selection{exception}. "
        return (method * (not self.unavailable_reason) + self.missing_note).strip()

    def build_coefficient_table(
        self, exponentiate: bool = False, level: float = 0.95, displayed_only: bool = False
    ) -> pd.DataFrame:
        """Tabulate every coefficient. With `displayed_only`, the others have no interval."""
        model, inference, is_ordinary = self.model, self.model.inference, self._is_ordinary
        coef, errors = model.estimate.coef, inference.std_errors
        results = np.full((3, len(coef)), np.nan)
        if is_ordinary.any():
            results[0] = inference.build_coefficient_table()["p_value"]
            results[1:] = inference.compute_displayed_intervals(level).T
            results[:, ~is_ordinary] = np.nan
            # A linear mixed model's table has no p-values, but a treatment needs one.
            if self.is_adjusted and (lacks_test := is_ordinary & np.isnan(results[0])).any():
                tests = self.compute_contrasts(_build_indicators(lacks_test).astype(np.float64))
                results[0, lacks_test] = tests["p_value"]
        rows = self._is_finite & ~is_ordinary & (errors > 0)
        rows &= model.layout.is_displayed | (not displayed_only)
        if rows.any() and not self.unavailable_reason:
            results[:, rows] = self._adjust_contrasts(_build_indicators(rows), errors[rows], level)
        if exponentiate:
            with np.errstate(over="ignore"):
                coef, results[1:] = np.exp(coef), np.exp(results[1:])
        return _build_table(build_label_columns(model.layout.coefficients), coef, errors, *results)

    def compute_contrasts(self, contrasts: Floats, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the linear combinations of the coefficients that are the rows of `contrasts`."""
        is_used, estimates = contrasts != 0, contrasts @ np.nan_to_num(self.model.estimate.coef)
        estimates[is_used[:, ~self.model.is_estimable].any(axis=1)] = np.nan
        mask = is_used.any(axis=0) & self.model.is_estimable
        weights, results = contrasts[:, mask], np.full((3, len(contrasts)), np.nan)
        variances = np.vecdot(weights @ self._compute_covariance(mask), weights)
        errors = np.sqrt(np.where(np.isnan(estimates) | (variances < 0), np.nan, variances))
        is_valid = (errors > 0) & ~is_used[:, ~self._is_finite].any(axis=1)
        is_ordinary = ~is_used[:, ~self._is_ordinary].any(axis=1)
        if (rows := is_valid & is_ordinary).any():
            df = self._compute_test_df(contrasts[rows])
            results[0, rows] = _compute_tail(np.abs(estimates[rows]) / errors[rows], 1, df)
            half_widths = compute_radius(1 - level, 1, df) * errors[rows]
            results[1:, rows] = estimates[rows] + np.outer([-1, 1], half_widths)
        if (rows := is_valid & ~is_ordinary).any() and not self.unavailable_reason:
            results[:, rows] = self._adjust_contrasts(contrasts[rows], errors[rows], level)
        return _build_table({}, estimates, errors, *results)

    @cached_property
    def term_tests(self) -> pd.DataFrame:
        """Each term's `df`, Wald `statistic`, and the `p_value` that all its coefficients are 0."""
        layout, is_estimable = self.model.layout, self.model.is_estimable
        masks = (layout.term_indices == np.arange(len(layout.terms))[:, None]) & is_estimable
        df, results = masks.sum(axis=1), np.full((2, len(masks)), np.nan)
        is_tested = df <= _MAX_TESTED_COEFFICIENTS
        results[:, is_tested] = self._test_hypotheses([*map(_build_indicators, masks[is_tested])])
        table = {"df": df, "statistic": results[0], "p_value": results[1]}
        return pd.DataFrame(table, pd.Index(layout.term_labels, name="term"))

    def test_contrasts(self, contrasts: Floats) -> float:
        """Return the p-value that all the linearly independent rows of `contrasts` are 0."""
        return float(self._test_hypotheses([contrasts])[1][0])

    def _test_hypotheses(self, hypotheses: Sequence[NDArray[Any]]) -> tuple[Floats, Floats]:
        """Return the Wald statistic and the p-value of each matrix of contrasts."""
        coef, df = np.nan_to_num(self.model.estimate.coef), np.array([*map(len, hypotheses)])
        # For each hypothesis, the contrast whose estimate and variance are the Wald statistic.
        contrasts = np.full((len(df), len(coef)), np.nan)
        for contrast, matrix in zip(contrasts, hypotheses, strict=True):
            if (mask := matrix.any(axis=0)).any() and self._is_finite[mask].all():
                covariance = matrix[:, mask] @ self._compute_covariance(mask) @ matrix[:, mask].T
                solution = solve_covariance(covariance, matrix @ coef, _SINGULAR_TOLERANCE)
                contrast[:] = solution @ matrix
        statistic = np.maximum(contrasts @ coef, 0)
        p_value, roots = np.where(statistic == 0, 1, np.nan), np.sqrt(statistic)
        is_ordinary = ~contrasts[:, ~self._is_ordinary].any(axis=1)
        if (rows := (roots > 0) & is_ordinary).any():
            test_df = self._compute_test_df(contrasts[rows])
            p_value[rows] = _compute_tail(roots[rows], df[rows], test_df)
        for is_joint in (False, True):
            rows = (roots > 0) & ~is_ordinary & ((df > 1) == is_joint)
            if rows.any() and not self.unavailable_reason:
                errors, truncation = self._truncate_contrasts(
                    contrasts[rows], roots[rows], df[rows]
                )
                norms = statistic[rows] / errors
                p_value[rows] = (
                    truncation.compute_joint_p_values(norms, df[rows])
                    if is_joint
                    else truncation.compute_p_values(norms)
                )
        return statistic, p_value

    def _compute_covariance(self, mask: Bools) -> Floats:
        return self.model.inference.compute_block(mask[self.model.is_estimable])

    def _compute_test_df(self, contrasts: NDArray[Any]) -> Floats:
        """Return the degrees of freedom of each contrast's variance; infinite for a z test."""
        inference = self.model.inference
        if isinstance(inference, SupportsContrastDf):
            df = inference.compute_contrast_df(1.0 * contrasts[:, self.model.is_estimable])
            return np.fmin(df, 1e10)
        return np.full(len(contrasts), np.fmin(inference.test_df or np.inf, np.inf))

    def _truncate_contrasts(
        self, contrasts: NDArray[Any], errors: Floats, df: Ints | int = 1
    ) -> tuple[Floats, TruncatedEstimates]:
        """Return the standard errors to use, and the distributions in those units. Each contrast
        stands for a hypothesis on `df` coefficients."""
        assert not isinstance(self._approximation, str)
        (quadratic, rivals), dims = self._approximation, self._selector.dimensions
        loadings, loss = contrasts @ quadratic.loadings, dims.selection_loss
        # A selection biases the chosen model's variance estimates down, but not the full model's.
        full_errors = np.linalg.norm(loadings @ quadratic.root, axis=1)
        errors = np.maximum(errors, full_errors * quadratic.error_inflation)
        is_partial = contrasts[:, quadratic.has_level_effect].any(axis=1) | (full_errors == 0)
        steps = errors / np.where(is_partial, errors, full_errors) ** 2
        # CMC's df omits the kept coefficients, whose estimates span further dimensions.
        is_kept = contrasts[:, self._find_coefficients(self.model.layout.kept_terms)].any(axis=1)
        n_droppable = dims.df - loss.count_region_df(0, dims.has_intercept)
        region_df = np.maximum(n_droppable + is_kept * df, dims.df)
        full_df = loss.compute_residual_df(np.array(dims.r), dims.r, dims.has_intercept, dims.scale)
        residual_df = np.fmin(self._compute_test_df(contrasts), full_df or np.inf)
        excluded = rivals.find_excluded_shifts(loadings * steps[:, None])
        return errors, TruncatedEstimates.from_intervals(excluded, region_df, residual_df)

    def _adjust_contrasts(self, contrasts: NDArray[Any], errors: Floats, level: float) -> Floats:
        """Return the p-values, the lower limits and the upper limits."""
        estimates = contrasts @ np.nan_to_num(self.model.estimate.coef)
        errors, truncation = self._truncate_contrasts(contrasts, errors)
        limits = estimates + errors * truncation.compute_limits(level)
        return np.vstack([truncation.compute_p_values(estimates / errors), limits])


def _build_indicators(mask: Bools) -> Bools:
    """Return the rows of the identity matrix that `mask` selects."""
    return np.flatnonzero(mask)[:, None] == np.arange(len(mask))


def _build_table(labels: dict[str, Any], *columns: Floats) -> pd.DataFrame:
    return pd.DataFrame(labels | dict(zip(_COLUMNS, columns, strict=True)))


@np.errstate(all="ignore")
def _compute_tail(norms: Floats, df: Any, residual_df: Floats) -> Floats:
    return np.exp(compute_log_tail(norms, df, residual_df))
