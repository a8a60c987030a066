"""Selection frequencies of terms and models over resamples of the rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from cmcformula.arguments import MAX_COUNT, validate_fraction, validate_integer
from cmcformula.criteria.criterion import Criterion
from cmcformula.errors import CmcError, ResamplingWarning, emit_warning, suggest_spelling
from cmcformula.likelihoods.cases import Cases
from cmcformula.report.document import Summary, SummaryMixin
from cmcformula.report.formatting.terms import TermTuple
from cmcformula.report.plots.resampling import plot_frequencies
from cmcformula.report.summaries.resampling_summary import summarize_bootstrap
from cmcformula.resampling.resample import Resample, describe_drawn_unit
from cmcformula.resampling.runs import (
    RunResult,
    build_criterion_index,
    build_warning_table,
    get_units,
    make_random_generator,
    run_tasks,
)
from cmcformula.selection import Selector
from cmcformula.selection.options import SearchOptions
from cmcformula.space import ModelSpace
lazy from cmcformula.report.plots.canvas import Canvas


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap(SummaryMixin):
    """Selection frequencies, returned by `Selection.bootstrap`.

    Each fraction is over the resamples in which the criterion selected a model.

    Attributes
    ----------
    terms : DataFrame
        The fraction of resamples in which each term (row) is selected by each criterion (column).
        A ``poly`` term counts at any degree.
    models : DataFrame
        One row for each model that a criterion selected, most frequent first: `criterion`,
        `terms`, `count`, `share`, and `selected`, which marks its choice on the original data.
    criteria : DataFrame
        One row per criterion: `answered` (resamples), `mean_size`, `n_models` (distinct choices),
        and `same_model`, the fraction of resamples with the same choice as the original data.
    selected : DataFrame
        Same shape as `terms`: whether the criterion selected the term on the original data.
    trouble : DataFrame
        One row of flags per resample, which ``trouble.sum()`` counts: `lost_level` (the design
        lost rank, as when a rare level is not drawn), `separated` (in a selected model),
        `unproven` (timeout or a failed fit), `failed`, and `saturated` (a selected model
        interpolated the distinct rows, and is not counted).
    subsample : float or None
        The fraction of rows drawn without replacement, or None for the ordinary bootstrap.
    drawn : str
        The resampling unit: "rows"; "cases", for frequency weights; or "groups", if rows are not
        independent.
    """

    terms: pd.DataFrame
    models: pd.DataFrame
    criteria: pd.DataFrame
    selected: pd.DataFrame
    trouble: pd.DataFrame
    subsample: float | None
    drawn: str = "rows"

    def summary(self) -> Summary:
        """Return the frequency tables and any warnings."""
        tables = self.terms, self.models, self.criteria, self.selected, self.trouble
        return summarize_bootstrap(*tables, self.subsample, self.drawn)

    def plot(self, criteria: Any = None, *, ax: Canvas = None) -> Axes:
        """Plot the terms' frequencies: bars for the first of `criteria`, markers for the others.

        `criteria` are one or more of the bootstrapped criteria, as names or objects; by default
        the first, AIC and BIC.
        """
        labels = list(self.terms.columns[self.criteria["answered"].to_numpy() > 0])
        if criteria is None:
            plotted = labels[:1] + [c for c in labels[1:] if c.removeprefix("Q") in ("AIC", "BIC")]
        else:
            names = criteria if pd.api.types.is_list_like(criteria) else [criteria]
            if not (plotted := [_find_label(name, labels) for name in names]):
                raise CmcError("criteria is empty; pass at least one, such as 'bic'")
        if not plotted:
            raise CmcError("there is nothing to plot: no criterion chose a model in any resample")
        selected = self.terms.index[self.selected[plotted[0]]]
        return plot_frequencies(self.terms[plotted], selected, ax)


def _find_label(criterion: Any, labels: Sequence[str]) -> str:
    """Find the label of `criterion`, ignoring case, a Q prefix and, as a fallback, parameters."""
    name = criterion.format_label() if isinstance(criterion, Criterion) else str(criterion)
    accepted = (name.casefold(), f"q{name.casefold()}")
    matches = [label for label in labels if label.casefold() in accepted]
    if isinstance(criterion, str):
        matches += [label for label in labels if label.casefold().partition("(")[0] in accepted]
    if matches:
        return matches[0]
    raise CmcError(
        f"the bootstrap has no frequencies for {name!r}, only for {', '.join(labels)}"
        + suggest_spelling(name, labels)
    )


def run_bootstrap(
    selector: Selector,
    criteria: Sequence[Criterion],
    n: int,
    *,
    seed: Any,
    subsample: float | None,
    options: SearchOptions,
) -> Bootstrap:
    """Repeat a finished selection on `n` resamples of its rows."""
    rng = make_random_generator(seed)
    generators = rng.spawn(validate_integer("n", n, minimum=1, maximum=MAX_COUNT))
    subsample = None if subsample is None else validate_fraction("subsample", subsample)
    space, index = selector.space, build_criterion_index(criteria, selector.likelihood)
    problem = selector.take_rows(selector.obs.weights > 0, criteria=criteria)
    cases = Cases(problem.likelihood)
    task = partial(_run_resample, problem, cases, subsample, options.time_limit)
    runs, saturated = zip(*run_tasks(task, generators, "Bootstrap", options), strict=True)
    warning_table = build_warning_table(runs, "resample").assign(saturated=saturated)
    if any(saturated):
        emit_warning(
            f"{sum(saturated)} of {len(runs)} resamples had so few distinct rows that a chosen "
            "model was saturated, and those choices are not counted. With this many columns, draw "
            "without replacement, as with subsample=0.9",
            ResamplingWarning,
        )

    names = {t: name for t, name in zip(space.term_index, space.names, strict=True) if t >= 0}
    frequencies = np.zeros((len(names), len(index)))
    selected, models, overview = np.zeros(frequencies.shape, dtype=bool), [], []
    for column, criterion in enumerate(criteria):
        original_units = get_units(selector, selector.choose_model(criterion).size)
        selected[_get_term_indices(space, original_units or ()), column] = True
        counts = Counter(units for run in runs if (units := run.units[column]) is not None)
        denominator = counts.total() or np.nan
        for units, count in counts.most_common():
            frequencies[_get_term_indices(space, units), column] += count
            labels, is_original = TermTuple(space.get_labels(units)), units == original_units
            models.append((index[column], labels, count, count / denominator, is_original))
        frequencies[:, column] /= denominator
        mean_size = sum(run.sizes[column] or 0 for run in runs) / denominator
        agreement = np.nan if original_units is None else counts[original_units] / denominator
        overview.append((counts.total(), mean_size, len(counts), agreement))
    terms = pd.Index(names.values(), name="term")
    return Bootstrap(
        pd.DataFrame(frequencies, terms, index),
        pd.DataFrame(models, columns=["criterion", "terms", "count", "share", "selected"]),
        pd.DataFrame(overview, index, ["answered", "mean_size", "n_models", "same_model"]),
        pd.DataFrame(selected, terms, index),
        warning_table,
        subsample,
        describe_drawn_unit(selector, cases),
    )


def _get_term_indices(space: ModelSpace, units: Sequence[int]) -> list[int]:
    spanned = {linear for linear, curve in space.curves if curve in units}
    return list({space.term_index[unit] for unit in units if unit not in spanned} - {-1})


def _run_resample(
    selector: Selector,
    cases: Cases,
    subsample: float | None,
    time_limit: float | None,
    rng: np.random.Generator,
) -> tuple[RunResult, bool]:
    return Resample(selector, cases, subsample, rng).select_models(time_limit)
