"""Model averaging."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.aliases import PREDICT_RULES, accept_aliases
from cmcformula.arguments import validate_flag, validate_fraction, validate_option
from cmcformula.criteria import Criterion, PenalizedCriterion
from cmcformula.errors import CmcError, UnprovenWarning, emit_warning, get_unproven_category
from cmcformula.formula import ModelMatrix
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.estimate import Ensemble, Parameters
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.fitting import drop_spanned_terms, fit_model
from cmcformula.likelihoods.layout import build_label_columns
from cmcformula.likelihoods.rows import Mask
from cmcformula.models.postestimation.averaged_prediction import AveragePredictor
from cmcformula.models.postestimation.prediction import predict_training_rows
from cmcformula.models.results import selection_tables as tables
from cmcformula.models.results.methods import format_average_methods
from cmcformula.models.results.overview import build_overview, format_model_count
from cmcformula.models.results.refits import Refits
from cmcformula.models.serialization.model_file import write_model_file
from cmcformula.models.serialization.saved_average import replace_with_average
from cmcformula.models.serialization.saved_model import serialize_model
from cmcformula.models.tables.averaged import AverageTableBuilder
from cmcformula.numerics.aliasing import find_undetermined_rows
from cmcformula.numerics.averaging import average_arrays
from cmcformula.numerics.linalg import Floats, find_independent_columns
from cmcformula.report.document import Paragraph, Summary, SummaryMixin, Table
from cmcformula.report.formatting.numbers import format_coefficient_table, format_fixed
from cmcformula.report.formatting.publication_table import PublicationTable
from cmcformula.report.plots.average import plot_importance, plot_ranked_models
from cmcformula.report.plots.fit import plot_coefficients
from cmcformula.report.summaries.resampling_summary import format_polynomial_note
from cmcformula.report.summaries.selection_summary import format_count, format_model
from cmcformula.selection import Selector
from cmcformula.selection.estimates import ModelEstimates
from cmcformula.selection.model_weights import (
    NEGLIGIBLE_FRACTION,
    WeightedModels,
    enumerate_by_weight,
)
from cmcformula.selection.options import SearchOptions
from cmcformula.selection.ranking import (
    RankedModels,
    validate_ranking_criterion,
    validate_ranking_limits,
)

# A model with a smaller weight changes no digit of a full average, so its fit is ignored.
_NEGLIGIBLE_WEIGHT = 1e-20
_MAX_DISPLAYED_ROWS, _MAX_DISPLAYED_MODELS = 60, 10


class Average(SummaryMixin):
    """Models averaged with weights exp(-delta / 2), returned by `Selection.average`.

    In MuMIn's "full" average, a model that lacks a term contributes a coefficient of 0. Its
    "conditional" average of a coefficient is over the models that have it, and NaN if none does.
    The `conditional` argument of a method defaults to the value passed to ``average``.

    Attributes
    ----------
    criterion : str
        The label of the criterion that defines the weights.
    coef : Series
        The averaged coefficients, in the full model's coding.
    std_error : Series
        Their unconditional standard errors: the square root of the weighted mean of each model's
        variance plus its squared distance from the average (Burnham and Anderson, 2004).
    importance : Series
        For each term, the summed weight of the models that have it; a ``poly`` term at any degree.
    left_out : float
        An upper bound on the fraction of the total weight in the omitted admissible models, and
        hence on their effect on an importance. It is exact to 1e-6 if the models are few enough to
        enumerate.
    coverage : str
        A description of which models are averaged.
    """

    def __init__(
        self,
        refits: Refits,
        criterion: PenalizedCriterion,
        matrix: ModelMatrix,
        weighted: WeightedModels,
        estimates: ModelEstimates,
        conditional: bool,
    ) -> None:
        design, selector = refits.design, refits.selector
        self._design, self._likelihood = drop_spanned_terms(design), selector.likelihood
        self._space = selector.space
        self._origin = refits.design.formula  # identifies the selection in a report
        self._estimates, self._conditional = estimates, conditional
        self._ranked = ranked = weighted.ranked[: len(estimates)]
        self.criterion = selector.format_label(criterion)
        self._columns = tables.build_ranking_columns(selector, ranked, criterion, None)
        space, weights = selector.space, ranked.weights
        self.left_out = float(weighted.compute_omitted_fractions()[len(ranked) - 1])
        self.coverage = _describe_coverage(selector, ranked, self.criterion, self.left_out)
        if refits.holdout:
            self.coverage += " They are fitted to the rows that selected, not to those held out."
        term_masks = space.mask_spanned_units(ranked.units).T[list(space.rules.is_term)]
        self._term_masks, self._curves = term_masks, design.spec.fixed.curves
        importance = [weights[mask].sum() for mask in term_masks]
        labels = pd.Index([term.label for term in design.terms], name="term")
        self.importance = pd.Series(np.minimum(importance, 1.0), labels, name="importance")

        has_weight = weights > _NEGLIGIBLE_WEIGHT
        self._weights = weights * has_weight
        self._prediction = self._likelihood.make_prediction_model()
        compute_extras = partial(self._prediction.compute_coding_extras, selector.obs)
        extras = [compute_extras(each.build_matrix().values) for each in self._design.imputations]
        extras = extras or [compute_extras(matrix.values)]
        self._shared_extras = {key: average_arrays(e[key] for e in extras) for key in extras[0]}
        self._layout = self._likelihood.coefficients(matrix.names, space.intercept)
        term_indices = [*(design.find_term(term.label) for term in self._design.terms), -1]
        self._assign = [term_indices[index] for index in matrix.assign]
        self._is_polynomial = [bool(term.degree) for term in design.terms]
        self._names = [each.label for each in self._layout]
        dimensions = selector.dimensions
        self._df = selector.selection_loss.compute_residual_df(
            ranked.size.astype(float), dimensions.r, dimensions.has_intercept, dimensions.scale
        )  # None if no dispersion is estimated
        self._aliased_count = aliased = int(estimates.aliased[has_weight].sum())
        if aliased:
            self.coverage += (
                f" Columns are aliased in {format_count(aliased, 'model')}, where their undefined "
                "coefficients count as 0."
            )
        if separated := int(estimates.separated[has_weight].sum()):
            self.coverage += (
                f" The data are separated in {format_count(separated, 'model')}, so the averages "
                "of the coefficients concerned are arbitrary."
            )
        mean, error = self._compute_moments(conditional)
        self.coef = pd.Series(mean, self._names, name="estimate")
        self.std_error = pd.Series(error, self._names, name="std_error")
        overview = build_overview("", design, selector, criterion)
        self._methods = format_average_methods(refits, overview, self.coverage, conditional)

    @cached_property
    def models(self) -> pd.DataFrame:
        """The models averaged, as `Selection.top` lists them."""
        return tables.build_ranking_table(self._space, self._ranked, self._columns, self.criterion)

    def _is_conditional(self, argument: bool | None) -> bool:
        return self._conditional if argument is None else validate_flag("conditional", argument)

    def _find_models_with_term(self, index: int) -> Mask:
        """Find the models that estimate coefficient `index` and include its term to that degree."""
        mask = (self._estimates.coef[:, index] != 0) | (self._estimates.variance[:, index] != 0)
        if (column := self._layout[index].column) is None or (term := self._assign[column]) < 0:
            return mask
        unit_terms, degree = self._space.term_index, column - self._assign.index(term)
        units = [unit for unit, unit_term in enumerate(unit_terms) if unit_term == term]
        if self._assign.count(term) == len(units) + 1 and self._is_polynomial[term]:
            units[:0] = [linear for linear, curve in self._space.curves if curve == units[0]]
        return mask & self._ranked.units[:, units[min(degree, len(units) - 1)]]

    def _compute_moments(
        self, conditional: bool, inflation: Floats | float = 1.0
    ) -> tuple[Floats, Floats]:
        """Compute the averages and standard errors, scaling model variances by `inflation`."""
        coef, variance, delta = self._estimates.coef, self._estimates.variance, self._ranked.delta
        inflation = np.broadcast_to(inflation, len(coef))
        mean, total_variance = np.full((2, coef.shape[1]), np.nan)
        has_weight = np.flatnonzero(self._weights)
        for index in range(coef.shape[1]):
            rows = np.flatnonzero(self._find_models_with_term(index)) if conditional else has_weight
            if len(rows):
                weights = special.softmax(-delta[rows] / 2) if conditional else self._weights[rows]
                values = coef[rows, index]
                mean[index] = weights @ values
                within = inflation[rows] * variance[rows, index]
                total_variance[index] = weights @ (within + (values - mean[index]) ** 2)
        return mean, np.sqrt(total_variance)

    def confint(
        self, level: float = 0.95, method: str = "adjusted", *, conditional: bool | None = None
    ) -> pd.DataFrame:
        """Compute confidence intervals: `coef` plus or minus a normal quantile times an error.

        For "wald", the error is `std_error`. For "adjusted", as in MuMIn, each model's standard
        error is first multiplied by the ratio of its t quantile to the normal quantile. The two
        are equal for a model class that estimates no dispersion.
        """
        tails = np.array([1 - validate_fraction("level", level), 1 + level]) / 2
        normal, inflation = special.ndtri(tails[1]), 1.0
        method = validate_option("method", method, ("adjusted", "wald"))
        if method == "adjusted" and self._df is not None:
            df, inverse = np.unique(self._df, return_inverse=True)
            inflation = (special.stdtrit(df, tails[1])[inverse] / normal) ** 2
        mean, error = self._compute_moments(self._is_conditional(conditional), inflation)
        limits = mean[:, None] + np.outer(normal * error, [-1, 1])
        return pd.DataFrame(limits, self._names, [f"{100 * tail:.6g} %" for tail in tails])

    def tidy(
        self,
        exponentiate: bool = False,
        *,
        conf_int: bool = False,
        level: float = 0.95,
        conditional: bool | None = None,
    ) -> pd.DataFrame:
        """Return `term`, `estimate` and `std_error` for each coefficient; see `Fit.tidy`."""
        scale = np.exp if validate_flag("exponentiate", exponentiate) else np.positive
        mean, error = self._compute_moments(self._is_conditional(conditional))
        with np.errstate(over="ignore"):
            columns = {"estimate": scale(mean), "std_error": error}
            if validate_flag("conf_int", conf_int):
                limits = scale(self.confint(level, conditional=conditional).to_numpy())
                columns |= {"conf_low": limits[:, 0], "conf_high": limits[:, 1]}
        return pd.DataFrame(build_label_columns(self._layout) | columns)

    @accept_aliases(PREDICT_RULES)
    def predict(
        self,
        newdata: Any = None,
        type: str | None = None,
        se_fit: bool = False,
        *,
        unseen: str = "error",
        **options: Any,
    ) -> pd.Series | pd.DataFrame:
        """Compute the weighted mean of the models' predictions, on the "link" or "response" scale.

        By default it predicts the link, for the training rows. With `se_fit` it returns the
        columns ``fit`` and ``se_fit``, an unconditional standard error like `std_error`. `unseen`
        and class-specific `options`, such as ``random=False``, are as for `Fit.predict`.
        Predictions always use the full average, even if `conditional` was set.
        """
        design, predictor = self._design, self._build_predictor()
        if newdata is not None:
            rows = predictor.build_new_rows(newdata, type, unseen, options)
            return predictor.predict(rows, type, se_fit, options)
        predict = partial(predictor.predict, type=type, se_fit=se_fit, options=options)
        x = design.build_matrix().values
        return design.pad_dropped_rows(predict_training_rows(design, x, options, predict))

    def _build_predictor(self) -> AveragePredictor:
        design, estimates, indices = self._design, self._estimates, np.flatnonzero(self._weights)
        extras = [{**estimates.extras[index], **self._shared_extras} for index in indices]
        models = Ensemble(self._layout, estimates.coef[indices], extras)
        get_matrix = cache(lambda: design.build_matrix().values)

        def find_undetermined(x: Floats) -> Mask:
            if not self._aliased_count:
                return np.zeros(len(x), bool)
            return find_undetermined_rows(get_matrix(), self._likelihood.obs.weights, x)

        # Batched models have predictions that are linear in the coefficients.
        roots = (
            None
            if estimates.is_batched.any()
            else partial(map, estimates.get_covariance_root, indices.tolist())
        )
        return AveragePredictor(
            design.spec,
            self._prediction,
            Parameters(self._layout, self._weights[indices] @ models.coef, None, extras[0]),
            lambda: get_matrix().mean(axis=0),
            find_undetermined,
            models,
            self._weights[indices],
            lambda: self._pooled_root,
            roots,
        )

    @cached_property
    def _pooled_root(self) -> Floats:
        return self._estimates.compute_pooled_root(self._weights)

    def plot(
        self,
        kind: str = "importance",
        *,
        ax: Any = None,
        exponentiate: bool | None = None,
        level: float = 0.95,
        conditional: bool | None = None,
    ) -> Any:
        """Draw the average with matplotlib, on `ax` if given, and return the Axes.

        Parameters
        ----------
        kind : {"importance", "coefficients", "models"}
            Each term's `importance`; the averaged coefficients except the intercept, with their
            intervals at `level`; or the terms of the best models, by cumulative weight.
        exponentiate : bool, optional
            Show odds, rate or hazard ratios. By default, if the model class has them and the
            formula has no spline or polynomial.
        """
        kind = validate_option("kind", kind, ("importance", "coefficients", "models"))
        if not self.importance.any():
            raise CmcError("the averaged models have no terms, so there is nothing to plot")
        if kind == "importance":
            return plot_importance(self.importance, self.criterion, ax)
        if kind == "models":
            return plot_ranked_models(self.models, self.criterion, ax)
        ratio = self._likelihood.wording.ratio
        # The exponential of a basis coefficient is not a ratio between two values of a variable.
        has_basis = any(v.vector.width > 1 for v in self._design.spec.fixed.variables.values())
        is_ratio = bool(ratio and not has_basis) if exponentiate is None else exponentiate
        table = self.tidy(is_ratio, conf_int=True, level=level, conditional=conditional)
        is_term = [c.column is not None and self._assign[c.column] >= 0 for c in self._layout]
        table = table.assign(term=self._names)[(table["std_error"] > 0) & np.array(is_term)]
        name = (ratio or "exp(coefficient)") if is_ratio else "Coefficient"
        title = "Conditional" if self._is_conditional(conditional) else "Full"
        ax = plot_coefficients(table, name, level, is_ratio, ax)
        ax.set_title(f"{title} model average", loc="left")
        return ax

    def make_table(
        self,
        *,
        scale: Mapping[str, float] | None = None,
        labels: Mapping[Any, str] | None = None,
        level: float = 0.95,
        exponentiate: bool | None = None,
        conditional: bool | None = None,
    ) -> PublicationTable:
        """Build a table for a paper: each term's averaged estimates, intervals and importance.

        The layout and arguments are those of `Fit.make_table`, and the intervals are `confint`'s.
        The model must have treatment contrasts.
        """
        conditional = self._is_conditional(conditional)
        estimates = self.confint(level, conditional=conditional)
        estimates.insert(0, "estimate", self._compute_moments(conditional)[0])
        options = {"scale": scale, "labels": labels, "level": level, "exponentiate": exponentiate}
        builder = AverageTableBuilder(
            self._fit_full_model(), estimates, self._compute_importance, **options
        )
        note = (
            "Each estimate is averaged over the models that have its term."
            if conditional
            else "A coefficient counts as 0 in a model without its term."
        )
        return builder.build_table(notes=[self.coverage, note])

    def _fit_full_model(self) -> Fitted:
        return fit_model(bind_design(self._likelihood, self._design), self._design)

    def _compute_importance(self, labels: Sequence[str]) -> float:
        """Sum the weights of the models with any of the terms `labels`, or their linear forms."""
        indices = [self.importance.index.get_loc(label) for label in labels]
        indices += [curve.linear for curve in self._curves if curve.term in indices]
        return min(float(self._ranked.weights @ self._term_masks[indices].any(axis=0)), 1.0)

    def methods(self) -> str:
        """Return a paragraph that describes this average, for the methods section of a paper."""
        return self._methods

    def save(self, path: str | PathLike[str], *, data_values: bool = False) -> Path:
        """Write the average to a JSON file, from which `load` can predict, and return its path.

        The file has each model's weight and coefficients, and the full average as its ``coef``.
        The rules of `Fit.save` protect the rows, applied to the full model. By default a file
        also has fewer fitted numbers than may determine a row. If the models' covariances would
        exceed that, it omits them, and a ``se_fit`` that needs them is approximate, with a warning.
        """
        data_values = validate_flag("data_values", data_values)
        full = self._fit_full_model()
        content = serialize_model(full, [self.coverage], data_values)
        content = replace_with_average(content, full, self._build_predictor(), data_values)
        return write_model_file(path, content)

    def summary(self, *, conditional: bool | None = None) -> Summary:
        """Summarise the best models, the terms' importance and the averaged coefficients."""
        importance = self.importance.sort_values(ascending=False, kind="stable")
        displayed = importance.iloc[:_MAX_DISPLAYED_ROWS]
        note = f"{len(displayed)} of {len(importance):,} terms; .importance has them all."
        note = note * (len(displayed) < len(importance)) + format_polynomial_note(displayed.index)
        title = f"Summed {self.criterion} weight of the models with each term"
        rows = list(zip(displayed.index, format_fixed(displayed, 3), strict=True))
        terms = Table(["Term", "Importance"], rows, "wr", title, note.strip())
        conditional = self._is_conditional(conditional)
        mean, error = self._compute_moments(conditional)
        used = ~np.isnan(mean) & ((mean != 0) | (error != 0))
        over = "over the models with the term" if conditional else "0 in a model without the term"
        header, title = (
            ["Estimate", "Std. Error", "2.5 %", "97.5 %"],
            f"Averaged coefficients ({over})",
        )
        names = compress(self._names, used)
        columns = [
            mean[used],
            error[used],
            *self.confint(conditional=conditional).to_numpy()[used].T,
        ]
        coefficients = format_coefficient_table(header, names, list(columns), "eeee", title=title)
        return Summary([Paragraph(self.coverage), self._format_models(), terms, coefficients])

    def _format_models(self) -> Table:
        count, ranked = min(len(self._ranked), _MAX_DISPLAYED_MODELS), self._ranked
        models = map(format_model, self._space.list_model_labels(ranked.units[:count]))
        decimals = {"k": 0, "value": 2, "delta": 2, "weight": 3, "cumulative_weight": 3}
        cells = [format_fixed(self._columns[name][:count], d) for name, d in decimals.items()]
        header = ["Model", "K", self.criterion, "Delta", "Weight", "Cumulative"]
        note = f"{count} of {len(ranked):,} models; .models has them all." * (count < len(ranked))
        return Table(header, list(zip(models, *cells, strict=True)), "wrrrrr", "Best models", note)


def average_models(
    refits: Refits,
    criterion: Criterion,
    n: int | None,
    delta: float | None,
    conditional: bool,
    options: SearchOptions,
) -> Average:
    """Average the `n` best models within `delta` or, by default, all but a negligible weight."""
    selector, started = refits.selector, time.perf_counter()
    n, window = validate_ranking_limits(n, delta)
    criterion = validate_ranking_criterion(selector, criterion, needs_weights=True)
    matrix, fitter = drop_spanned_terms(refits.design).build_matrix(), selector.expand_columns()
    coding = _build_coding_map(matrix.values, fitter.x, int(selector.space.intercept))
    # Reserve half of the time for fitting the enumerated models.
    time_slice = options.allot_time_fraction(started, 1 / 2)
    weighted = enumerate_by_weight(selector, criterion, n, window, time_slice)
    estimates = ModelEstimates(fitter, weighted.ranked, coding, options, started)
    average = Average(refits, criterion, matrix, weighted, estimates, conditional)
    ranked, percent = weighted.ranked, _format_percent(average.left_out)
    is_truncated = ranked.timed_out or len(estimates) < len(ranked)
    timed_out = ranked.timed_out or (is_truncated and options.compute_remaining_time(started) == 0)
    is_penalty_unproven = tables.warn_if_penalty_unproven(selector, criterion, "the weights are")
    if not (is_penalty_unproven or ranked.is_complete or ranked.timed_out):
        emit_warning(
            "Some models could not be fitted reliably, so the average may omit models with "
            "non-negligible weight. Another link may help.",
            UnprovenWarning,
        )
    if is_truncated if n else average.left_out >= NEGLIGIBLE_FRACTION:
        cause = "stopped at its time limit" if timed_out else "reached the maximum model count"
        remedy = "Raise time_limit, or restrict" if timed_out else "Restrict"
        emit_warning(
            f"The average {cause}: the omitted models have at most {percent} of the weight, which "
            f"bounds the error of each importance. {remedy} the models with keep or max_terms.",
            get_unproven_category(timed_out),
        )
    return average


def _format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, rounded up so that an upper bound stays valid."""
    return f"{math.ceil(fraction * 10_000) / 100:g}%"


def _describe_coverage(
    selector: Selector, ranked: RankedModels, label: str, left_out: float
) -> str:
    prefix, total = f"Average by {label} weight over", selector.counts.total
    if len(ranked) == total:
        return f"{prefix} all {format_count(total, 'admissible model')}."
    found = "best found" + " in the time allowed" * ranked.timed_out
    qualifier = "best" if ranked.is_complete else found
    return (
        f"{prefix} the {len(ranked):,} {qualifier} of {format_model_count(selector)}. "
        f"The rest hold at most {_format_percent(left_out)} of the weight."
    )


def _build_coding_map(matrix: Floats, blocks: Floats, n_leading: int) -> Floats:
    """Build T such that `matrix` @ T is the intercept (if `n_leading` is 1) and then `blocks`.

    A column common to both maps to itself, even if `matrix` is rank deficient.
    """
    coding = np.zeros((matrix.shape[1], n_leading + blocks.shape[1]), order="F")
    coding[:n_leading, :n_leading] = 1
    indices_by_hash: dict[int, list[int]] = {}
    for index in range(n_leading, matrix.shape[1]):
        indices_by_hash.setdefault(hash(matrix[:, index].tobytes()), []).append(index)
    unmatched = []
    for column, values in enumerate(blocks.T):
        if matches := indices_by_hash.get(hash(values.tobytes())):
            coding[matches.pop(0), n_leading + column] = 1
        else:
            unmatched.append(column)
    if unmatched:
        basis = find_independent_columns(matrix)
        norms = np.linalg.norm(matrix[:, basis], axis=0)
        solution = np.linalg.lstsq(matrix[:, basis] / norms, blocks[:, unmatched], rcond=None)[0]
        coding[np.ix_(basis, np.add(unmatched, n_leading))] = solution / norms[:, None]
    return coding
