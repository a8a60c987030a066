"""The result of a selection."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmcformula import resampling
from cmcformula.aliases import INTERVAL_RULES, PREDICT_RULES, accept_aliases
from cmcformula.arguments import (
    MAX_COUNT,
    validate_flag,
    validate_fraction,
    validate_integer,
    validate_option,
)
from cmcformula.criteria import CMC, EBIC, Criterion, resolve_criteria
from cmcformula.errors import (
    CmcError,
    TimeLimitWarning,
    UnprovenWarning,
    emit_warning,
    get_unproven_category,
)
from cmcformula.models.results import selection_tables as tables
from cmcformula.models.results.adjusted import AdjustedInference
from cmcformula.models.results.average import Average, average_models
from cmcformula.models.results.default_criteria import DefaultCriteria
from cmcformula.models.results.fit import FIT_KINDS, Fit
from cmcformula.models.results.methods import format_methods
from cmcformula.models.results.overview import build_choice_row, build_overview
from cmcformula.models.results.provenance import SelectionProvenance
from cmcformula.models.results.refits import Refits
from cmcformula.models.results.report_page import build_sections, write_report
from cmcformula.models.results.snapshot import SELECTION_KINDS, SelectionSnapshot
from cmcformula.models.results.user_model import fit_user_model
from cmcformula.models.results.validation import Validation, check_validation, validate_selection
from cmcformula.models.tables.builder import TableBuilder
from cmcformula.report.document import Summary
from cmcformula.report.formatting.publication_table import PublicationTable
from cmcformula.report.summaries import selection_summary as layout
from cmcformula.resampling.runs import TIME_LIMIT
from cmcformula.selection.double_selection import DoubleSelector
from cmcformula.selection.options import SearchOptions
from cmcformula.selection.ranking import (
    RankedModels,
    find_best_models,
    find_minimal_models,
    validate_ranking_criterion,
    validate_ranking_limits,
)
from cmcformula.space.counting import iter_admissible_models


class Selection:
    """The best model of every size, and each criterion's choice among them, returned by `cmc`.

    Every method reuses the search that `cmc` ran, unless documented otherwise.
    Without ``criterion=``, a method uses the primary criterion, which is the first of `criteria`.
    """

    def __init__(
        self,
        call: str,
        refits: Refits,
        defaults: DefaultCriteria,
        options: SearchOptions,
        remaining_time: float | None,
    ) -> None:
        self._call, self._refits, self._defaults, self._options = call, refits, defaults, options
        self._design, self._selector = refits.design, refits.selector
        self._run_search(remaining_time)

    def _run_search(self, time_limit: float | None) -> None:
        selector, options = self._selector, replace(self._options, time_limit=time_limit)
        vars(self).pop("_overview", None)
        selector.run_search(options, first=self._defaults.primary)
        if not selector.is_finished:
            category = get_unproven_category(selector.timed_out)
            emit_warning(layout.format_proof_status(self._overview), category)

    @cached_property
    def _overview(self) -> layout.SelectionOverview:
        return build_overview(self._call, self._design, self._selector, self._defaults.primary)

    def _take_snapshot(self, criterion: str | Criterion | None) -> SelectionSnapshot:
        criterion, overview = self._defaults.resolve_criterion(criterion), self._overview
        if criterion in self._selector.criteria:
            choice = overview.choices[self._selector.criteria.index(criterion)]
        else:
            choice = build_choice_row(self._selector, criterion)
        return SelectionSnapshot(self._refits, criterion, replace(overview, primary=choice))

    def _set_primary(self, criterion: Criterion) -> None:
        """Make `criterion`, one of `criteria`, the primary criterion."""
        criteria = tuple(dict.fromkeys([criterion, *self._defaults.criteria]))
        self._defaults = replace(self._defaults, criteria=criteria)
        vars(self).pop("_overview", None)

    def resume(self, time_limit: float | None = 60) -> Selection:
        """Resume a search that timed out, for `time_limit` more seconds (None: no limit).

        The search continues from its saved state. The Selection is updated in place, and returned.
        """
        self._run_search(time_limit)
        return self

    @property
    def nobs(self) -> float:
        """n: the number of rows of positive weight on which the selection was made."""
        return self._selector.likelihood.nobs

    @property
    def df(self) -> int:
        """The degrees of freedom of CMC's region: the full model's rank minus any kept columns."""
        return self._selector.dimensions.df

    @property
    def n_models(self) -> int:
        """The number of admissible models; see `n_models_exact`."""
        return self._selector.counts.total

    @property
    def n_models_exact(self) -> bool:
        """Whether `n_models` and m(k) are exact.

        If not, the summary states how they were counted: as upper bounds if an exact count under
        the constraints is intractable, or by columns instead of rank if columns outnumber rows.
        """
        return self._selector.counts.is_exact

    @cached_property
    def full(self) -> Fit:
        """The full model's fit, on the rows used for the selection."""
        return Fit(self._refits.full_model, provenance=SelectionProvenance())

    @property
    def confounders(self) -> tuple[str, ...]:
        """The terms that were selected as predictors of `treatment`, and are in every model."""
        if not isinstance(self._selector, DoubleSelector):
            return ()
        return self._selector.list_predictors()

    @property
    def model(self) -> Fit:
        """The fit that the primary criterion selects. Raises CmcError if it selects no model."""
        return self.select()

    @property
    def ml_set(self) -> pd.DataFrame:
        """The admissible model of highest likelihood at each size, indexed by size.

        The columns are `terms`, `deviance`, `loglik`; `lr`, the likelihood ratio against the full
        model; `max_alpha`, the largest alpha whose region contains the model; `aic` and `bic` (QAIC
        and QBIC for a quasi family); `n_models`, the number m(k) of admissible models; `proven`;
        and `lr_bound`, a lower bound on `lr` over the admissible models of the size. Least squares
        adds `r_squared`, `adj_r_squared` and `cp`, as in leaps.
        """
        return tables.build_ml_set_frame(self._selector, self._overview.sizes)

    @property
    def selections(self) -> pd.DataFrame:
        """Each criterion's choice: `size`, `terms`, `value` (for CMC, its statistic) and `proven`.

        A criterion that selects no model has missing values; `select` and the summary give the
        reason.
        """
        return tables.build_selections_frame(self._overview.choices)

    def select(
        self,
        criterion: str | Criterion | None = None,
        *,
        size: int | None = None,
        terms: Sequence[str] | str | None = None,
    ) -> Fit:
        """Return the fit specified by `criterion`, `size` or `terms`, without a new search.

        Parameters
        ----------
        criterion
            A name such as ``"bic"``, or an object such as ``CMC(alpha=0.1)``. It need not be one
            of `selections`. A penalty with ``c="cv"`` searches its folds on first use.
        size
            Instead of `criterion`, a size in `ml_set`, whose best model is returned.
        terms
            Instead of either, a subset of the formula's terms, admissible or not. The fit's summary
            compares it with the selected models.

        Returns
        -------
        Fit
            The same as `glm` returns for the model's formula on the same rows or, with
            ``holdout=``, on the held-out rows. It keeps those rows in ``update``, and its summary
            states how it was selected.
        """
        if sum(value is not None for value in (criterion, size, terms)) > 1:
            raise CmcError("select accepts only one of criterion, size and terms")
        if terms is not None:
            return fit_user_model(self._refits, self._defaults.region, terms)
        if size is None:
            return self._select_by_criterion(self._defaults.resolve_criterion(criterion))
        size = validate_integer("size", size, minimum=0, maximum=MAX_COUNT)
        sizes = np.flatnonzero(np.isfinite(self._selector.ml_set.loss))
        if size not in sizes:
            nearest = sorted(sizes[np.argsort(np.abs(sizes - size), kind="stable")[:2]].tolist())
            raise CmcError(
                f"the ML set has no model of size {size}; the nearest sizes are {nearest}. A size "
                "counts columns, so a factor adds one less than its number of levels"
            )
        proven = bool(self._selector.ml_set.proven[size])
        return self._refits.get_fit(size, f"as the best of size {size}", proven)

    def _select_by_criterion(self, criterion: Criterion) -> Fit:
        finished, dimensions = self._selector.is_finished, self._selector.dimensions
        choice = build_choice_row(self._selector, criterion)
        if finished and not choice.proven:
            emit_warning(
                "The search of the folds stopped at its time limit or failed to fit a model, so c "
                "is not proven best.",
                get_unproven_category(self._selector.timed_out),
            )
        if choice.size is None:
            has_ebic = isinstance(criterion, CMC) and not EBIC().get_unavailable_reason(dimensions)
            hint = ". A penalized criterion still applies: try select('ebic')" * has_ebic
            raise CmcError(f"{choice.label} selects no model: {choice.reason}{hint}")
        return self._refits.get_fit(choice.size, f"by {choice.label}", choice.proven)

    @accept_aliases(PREDICT_RULES)
    def predict(
        self,
        newdata: Any = None,
        type: str | None = None,
        se_fit: bool = False,
        *,
        criterion: str | Criterion | None = None,
        **options: Any,
    ) -> pd.Series | pd.DataFrame:
        """Predict with `model`, or with the choice of `criterion`; see `Fit.predict`."""
        return self.select(criterion).predict(newdata, type=type, se_fit=se_fit, **options)

    @accept_aliases(INTERVAL_RULES)
    def tidy(
        self,
        criterion: str | Criterion | None = None,
        *,
        level: float = 0.95,
        exponentiate: bool = False,
        conf_int: bool = True,
    ) -> pd.DataFrame:
        """Tabulate the chosen model's coefficients, with intervals that account for the selection.

        An interval covers the coefficient that the chosen model has under the true means, which
        is not the full model's if an omitted term matters. It can be asymmetric, and need not
        contain the estimate. With ``holdout=``, the intervals are the held-out fit's ordinary ones.

        Parameters
        ----------
        criterion
            The criterion whose choice is described; by default, the primary one.
        level
            The confidence level.
        exponentiate
            Convert the estimates and limits to odds, rate or hazard ratios.
        conf_int
            Whether to include the limits.

        Returns
        -------
        DataFrame
            `term`, `estimate` and `std_error`, as in `Fit.tidy`, and the adjusted `p_value`,
            `conf_low` and `conf_high`. Where those are NaN, ``attrs["note"]`` and the summary say
            why.
        """
        level, exponentiate = (
            validate_fraction("level", level),
            validate_flag("exponentiate", exponentiate),
        )
        adjusted = self._get_adjusted(criterion)
        table = adjusted.build_coefficient_table(exponentiate, level)
        table.attrs["note"] = adjusted.note
        return table if validate_flag("conf_int", conf_int) else table.iloc[:, :-2]

    @accept_aliases(INTERVAL_RULES)
    def confint(
        self, criterion: str | Criterion | None = None, *, level: float = 0.95
    ) -> pd.DataFrame:
        """Return the selection-adjusted intervals of `tidy`, in the layout of `Fit.confint`."""
        limits = self.tidy(criterion, level=level)[["conf_low", "conf_high"]].to_numpy()
        columns = [f"{100 * tail:.6g} %" for tail in ((1 - level) / 2, (1 + level) / 2)]
        return pd.DataFrame(limits, self._get_adjusted(criterion).model.layout.names, columns)

    def test_terms(self, criterion: str | Criterion | None = None) -> pd.DataFrame:
        """Test each term of the chosen model as a whole, accounting for the selection.

        Returns
        -------
        DataFrame
            Indexed by term: `df`, the number of its coefficients; their Wald `statistic`; and the
            adjusted `p_value` of the hypothesis that all are 0, which is that of `tidy` if `df` is
            1. For a term that is in an interaction, the hypothesis depends on the coding.
        """
        return self._get_adjusted(criterion).term_tests.copy()

    def make_table(
        self,
        criterion: str | Criterion | None = None,
        *,
        crude: bool = False,
        scale: Mapping[str, float] | None = None,
        labels: Mapping[Any, str] | None = None,
        level: float = 0.95,
        exponentiate: bool | None = None,
    ) -> PublicationTable:
        """Tabulate the choice of `criterion`, with intervals and tests adjusted as in `tidy`.

        The other arguments are as in `Fit.make_table`.
        """
        options = {"scale": scale, "labels": labels, "exponentiate": exponentiate}
        adjusted = self._get_adjusted(criterion)
        builder = TableBuilder.from_selection(adjusted, self._design, level=level, **options)
        is_proven = self._take_snapshot(criterion).overview.primary.proven
        return builder.build_table(crude, ["The choice is not proven best."] * (not is_proven))

    def _get_adjusted(self, criterion: str | Criterion | None) -> AdjustedInference:
        criterion = self._defaults.resolve_criterion(criterion)
        self._select_by_criterion(criterion)  # raises CmcError if it selects no model
        size = self._selector.choose_model(criterion).size
        assert size is not None
        return self._refits.get_adjusted(criterion, size)

    def models(self) -> Iterator[tuple[str, ...]]:
        """Iterate over the admissible models, each as a tuple of term labels."""
        models = iter_admissible_models(self._selector.rules, self._selector.sizes)
        return map(self._selector.space.get_labels, models)

    def top(
        self,
        n: int | None = None,
        criterion: str | Criterion | None = None,
        *,
        delta: float | None = None,
        time_limit: float | None = 60,
    ) -> tables.RankingTable:
        """Rank all admissible models by a penalized criterion, like MuMIn's ``dredge``.

        It returns the `n` best, or those within `delta` of the best, or the `n` best of those; by
        default, the 10 best. It runs a separate search, and is exact without fitting every model.
        The default `criterion` is the first of `criteria` that can weight models, or BIC if
        `criteria` was not given. If none can, it is AdjR2 if that is listed and `delta` is None,
        and otherwise BIC.

        Returns
        -------
        DataFrame
            Best first: `size`, `terms`, the parameter count `k`, `deviance`, `loglik`, `lr`, the
            criterion (as `value`, and under its name, such as `aicc`), its difference `delta` from
            the best, `weight`, which is exp(-delta / 2) scaled to sum to 1 over these rows, and
            `cumulative_weight`. `proven` is False, with a warning, if any may be missing. The
            attribute ``criterion`` and the printed footer name the criterion.
        """
        started, selector = time.perf_counter(), self._selector
        options = replace(self._options, time_limit=time_limit)
        n, window = validate_ranking_limits(n, delta)
        needs_weights = delta is not None
        criterion = self._defaults.resolve_ranking(criterion, selector.dimensions, needs_weights)
        ranking = validate_ranking_criterion(selector, criterion, needs_weights)
        ranked = find_best_models(selector, ranking, n or 10, options, window)
        if not tables.warn_if_penalty_unproven(selector, ranking, "the ranking is"):
            _warn_if_incomplete(ranked, "better models may be missing")
        remaining, label = options.compute_remaining_time(started), selector.format_label(ranking)
        columns = tables.build_ranking_columns(selector, ranked, ranking, remaining)
        return tables.build_ranking_table(selector.space, ranked, columns, label)

    def confidence_set(
        self, alpha: float | None = None, *, time_limit: float | None = 60
    ) -> tables.ConfidenceSet:
        """Find the minimal admissible models inside the likelihood ratio region.

        These models are not rejected at level `alpha`, but all their admissible submodels are. An
        admissible model is in the region if and only if it contains one of them. The default level
        is that of the first CMC in `criteria`, or else `cmc`'s `alpha`. It runs a separate search.

        Returns
        -------
        ConfidenceSet
            A DataFrame of `size`, `terms`, `deviance`, `loglik`, `lr`, `max_alpha` and `proven`,
            whose attribute ``common_terms`` lists the terms that are in all its models.
        """
        criterion = self._defaults.region if alpha is None else CMC(alpha)
        started, options = time.perf_counter(), replace(self._options, time_limit=time_limit)
        ranked = find_minimal_models(self._selector, criterion, options)
        _warn_if_incomplete(ranked, "models may be missing, so common terms may not be common")
        remaining = options.compute_remaining_time(started)
        return tables.build_confidence_frame(self._selector, ranked, criterion, remaining)

    def average(
        self,
        criterion: str | Criterion | None = None,
        *,
        n: int | None = None,
        delta: float | None = None,
        conditional: bool = False,
        time_limit: float | None = 60,
    ) -> Average:
        """Average the models by their criterion weights, like MuMIn's ``model.avg``.

        It adds models, best first, until the omitted ones provably cannot change any importance
        by 0.01; with `n` or `delta`, it uses those that `top` returns. After `time_limit` seconds
        it stops, and warns with a bound on the omitted weight. Each model is fitted to the rows
        used for the selection. With `conditional`, each coefficient is averaged over the models
        that have it. The default `criterion` is the first of `criteria` that can weight models,
        or BIC if none can or `criteria` was not given.
        """
        options = replace(self._options, time_limit=time_limit)
        conditional = validate_flag("conditional", conditional)
        dimensions = self._selector.dimensions
        resolved = self._defaults.resolve_ranking(criterion, dimensions, needs_weights=True)
        return average_models(self._refits, resolved, n, delta, conditional, options)

    def bootstrap(
        self,
        n: int = 200,
        *,
        seed: Any = None,
        criteria: Any = None,
        subsample: float | None = None,
        time_limit: float | None = TIME_LIMIT,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> resampling.Bootstrap:
        """Repeat the selection on `n` resamples of its rows, and count each criterion's choices.

        Parameters
        ----------
        n, seed
            The number of resamples, and the random seed. Results do not depend on `n_jobs`.
        criteria
            By default, those of `selections`, with the primary criterion first.
        subsample
            Draw this fraction of the rows without replacement, instead of all with replacement.
            Repeated rows inflate the selection frequency of inactive terms; 0.5 avoids that.
        time_limit
            Seconds for each resample's search.
        n_jobs, progress
            The number of workers, and whether to show a progress bar; by default, as for `cmc`.
            ``joblib.parallel_config`` can send the work to processes or a Dask cluster.
        """
        options, resolved = self._resolve_resampling_options(time_limit, n_jobs, progress, criteria)
        return resampling.run_bootstrap(
            self._selector, resolved, n, seed=seed, subsample=subsample, options=options
        )

    def validate(
        self,
        n: int = 200,
        *,
        seed: Any = None,
        criterion: str | Criterion | None = None,
        times: Any = None,
        time_limit: float | None = TIME_LIMIT,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Validation:
        """Estimate the chosen model's scores on new data by the bootstrap, like ``rms::validate``.

        Each of `n` resamples repeats the whole selection. Its model's scores there, minus its
        scores on the original rows, estimate the optimism of the apparent scores. With
        ``holdout=``, the chosen model is refitted to resamples of the held-out rows.

        Parameters
        ----------
        criterion
            The criterion whose choice is validated; by default, the primary one.
        times : float or list of float, optional
            For a Cox model, the times of the absolute risks; by default, the median event time.
        n, seed, time_limit, n_jobs, progress
            As for `bootstrap`.
        """
        options = self._resolve_resampling_options(time_limit, n_jobs, progress, None)[0]
        criterion = self._defaults.resolve_criterion(criterion)
        self._select_by_criterion(criterion)  # raises CmcError if it selects no model
        return validate_selection(self._refits, criterion, n, seed, times, options)

    def cross_validate(
        self,
        folds: Any = 10,
        *,
        by: str = "criterion",
        seed: Any = None,
        criteria: Any = None,
        time_limit: float | None = TIME_LIMIT,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> resampling.CrossValidation:
        """Estimate each criterion's out-of-sample deviance, repeating the selection in every fold.

        `folds` is a number of random folds, which are stratified by a binary response, or a fold
        label for each row, or the name of a column of labels, such as a cluster identifier. With
        ``by="size"``, it scores each fold's best model of each size, instead of the criteria's
        choices. The other arguments are as for `bootstrap`.
        """
        by_size = validate_option("by", by, ("criterion", "size")) == "size"
        if by_size and criteria is not None:
            raise CmcError("by='size' scores sizes, not criteria; omit criteria=")
        if isinstance(folds, str):
            folds = self._design.get_column(folds)
        options, resolved = self._resolve_resampling_options(time_limit, n_jobs, progress, criteria)
        return resampling.cross_validate(
            self._selector,
            resolved,
            self._design.index,
            folds,
            seed=seed,
            options=options,
            by_size=by_size,
        )

    def _resolve_resampling_options(
        self, time_limit: float | None, n_jobs: int | None, progress: bool | None, criteria: Any
    ) -> tuple[SearchOptions, tuple[Criterion, ...]]:
        n_jobs = self._options.n_jobs if n_jobs is None else n_jobs
        progress = self._options.progress if progress is None else progress
        options, defaults = SearchOptions(time_limit, n_jobs, progress), self._defaults
        resolved = (defaults.primary, *defaults.criteria) if criteria is None else criteria
        return options, resolve_criteria(resolved, defaults.alpha)

    def summary(self, criterion: str | Criterion | None = None) -> Summary:
        """Summarise the ML set, every criterion's choice, and one model's coefficients.

        That model is the choice of `criterion`; by default, `model`. Print the result, or call its
        ``to_markdown``, ``to_latex`` or ``to_html``.
        """
        return self._take_snapshot(criterion).format_summary()

    def plot(
        self, kind: str = "ml_set", *, criterion: str | Criterion | None = None, ax: Any = None
    ) -> Any:
        """Draw the selection with matplotlib, on `ax` if given, and return the Axes.

        Parameters
        ----------
        kind
            ``"ml_set"``: the likelihood ratio by size, with CMC's cutoffs and every choice.
            ``"map"``: the terms of the best model of each size. ``"alpha"``: CMC's choice at every
            alpha. ``"criteria"``: the penalized criteria by size. ``"coefficients"``,
            ``"effects"`` and ``"diagnostics"``: those of the chosen model. For frequencies, use
            ``bootstrap().plot()``.
        criterion
            The criterion whose choice is marked or drawn; by default, the primary one.
        """
        if str(kind) in ("bootstrap", "cross_validate", "validate"):
            raise CmcError(f"kind={kind!r} requires resampling; call {kind}(seed=1).plot()")
        kind = validate_option("kind", kind, SELECTION_KINDS + FIT_KINDS)
        if kind == "coefficients":
            adjusted = self._get_adjusted(criterion)
            return TableBuilder.from_selection(adjusted, self._design).plot_estimates(ax)
        if kind in FIT_KINDS:
            return self.select(criterion).plot(kind, ax=ax)
        return self._take_snapshot(criterion).plot_selection(kind, ax)

    def methods(
        self, criterion: str | Criterion | None = None, *, validation: Validation | None = None
    ) -> str:
        """Return a paragraph that describes this selection, for the methods section of a paper.

        It describes the choice of `criterion`; by default, of the first of `criteria`. It adds
        the scores of any `validation`, the result of `validate` for that choice.
        """
        check_validation(validation, snapshot := self._take_snapshot(criterion))
        return format_methods(snapshot, validation)

    def report(
        self,
        path: str | PathLike[str],
        *,
        criterion: str | Criterion | None = None,
        title: str | None = None,
        bootstrap: resampling.Bootstrap | None = None,
        cross_validation: resampling.CrossValidation | None = None,
        validation: Validation | None = None,
        average: Average | None = None,
        plots: bool = True,
        crude: bool = False,
        scale: Mapping[str, float] | None = None,
        labels: Mapping[Any, str] | None = None,
    ) -> Path:
        """Write one self-contained HTML page, and return its path.

        It contains the chosen model's table, the summary, the plots and `methods`, and any
        results of `bootstrap`, `cross_validate`, `validate` and `average` that are passed in. The
        model is the choice of `criterion`; by default, of the first of `criteria`. With
        ``plots=False`` it needs no matplotlib. `crude`, `scale` and `labels` are as in
        `make_table`.
        """
        if not isinstance(title, str | None):
            raise CmcError(f"title must be a string, such as 'Low birth weight', not {title!r}")
        title = title or f"Model selection for {self._design.response_label}"
        snapshot, plots = self._take_snapshot(criterion), validate_flag("plots", plots)
        table_options = {"crude": crude, "scale": scale, "labels": labels}
        check_validation(validation, snapshot)
        sections = build_sections(
            snapshot, bootstrap, cross_validation, validation, average, plots, table_options
        )
        return write_report(path, title, sections, plots)

    def __repr__(self) -> str:
        return str(layout.build_brief_summary(self._overview, self._design.dropped_note))

    def _repr_html_(self) -> str:
        return layout.build_brief_summary(self._overview, self._design.dropped_note).to_html()


def _warn_if_incomplete(ranked: RankedModels, consequence: str) -> None:
    if ranked.timed_out:
        message = (
            f"The search stopped at its time limit: {consequence}. Raise time_limit to finish."
        )
        emit_warning(message, TimeLimitWarning)
    elif not ranked.is_complete:
        message = f"Some models could not be fitted reliably: {consequence}. Another link may help."
        emit_warning(message, UnprovenWarning)
