"""Out-of-sample predictions and scores, with the selection redone inside every fold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from cmcformula.arguments import validate_integer, validate_option
from cmcformula.criteria import BIC, CMC, Criterion, Penalty, resolve_criterion
from cmcformula.errors import CmcError
from cmcformula.inference.covariance import sum_by_group
from cmcformula.likelihoods.binding import take_rows
from cmcformula.likelihoods.cases import Cases, partition_counts
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.interfaces.outcomes import Outcome
from cmcformula.likelihoods.rows import Mask
from cmcformula.likelihoods.scoring.calibration import build_calibration_table
from cmcformula.numerics.linalg import Floats
from cmcformula.report.document import Summary, SummaryMixin
from cmcformula.report.formatting.terms import TermTuple
from cmcformula.report.plots.resampling import (
    plot_calibration,
    plot_cross_validation,
    plot_deviance_by_size,
)
from cmcformula.report.summaries.resampling_summary import SCORE_NAMES, summarize_cross_validation
from cmcformula.resampling.runs import (
    RunResult,
    build_criterion_index,
    build_warning_table,
    make_random_generator,
    run_selection,
    run_tasks,
)
from cmcformula.selection import Selector
from cmcformula.selection.folds import Fold, FoldAssignment, assign_round_robin
from cmcformula.selection.options import SearchOptions
lazy from cmcformula.report.plots.canvas import Canvas


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(SummaryMixin):
    """Out-of-sample predictions and scores, returned by `Selection.cross_validate`.

    With ``by="size"``, each size of the ML set takes the role of a criterion.

    Attributes
    ----------
    scores : DataFrame
        One row per criterion: `deviance`, the held-out deviance per observation (for least squares,
        the mean squared error), and its `std_error` over folds; `difference` from the best
        criterion, and the paired `difference_se`, by which to compare criteria; and `mean_size`.
        Then the scores of the pooled `predictions`: `auc` and `brier` for probabilities, `rmse`
        for means, or `concordance` for relative risks. All are NaN for a criterion that selected
        no model in some fold.
    predictions : DataFrame
        One row per observation and one column per criterion: the response-scale prediction of the
        model selected and fitted without that row's fold. Each category has a column, under the
        criterion. It is NaN for a row that is not scored. If frequency weights put a row's cases
        in several folds, it is the mean over the scored cases; `scores` and `calibration` use the
        per-case predictions.
    folds : DataFrame
        One row per fold and criterion: `fold`, `criterion`, `size`, `terms`, `deviance` (the sum
        over the fold's rows) and `n` (the rows scored, or the cases for frequency weights).
    assignment : Series
        Each row's fold, with the data's index. Rows of zero weight are omitted. A row whose cases
        are in several folds has an entry for each of those folds.
    case_counts : Series
        The number of cases in each entry of `assignment`; 1 without frequency weights.
    trouble : DataFrame
        One row per fold: `lost_level`, `separated`, `unproven` and `failed`, as in `Bootstrap`; and
        `unscored`, the number of cases that some selected model cannot predict because the training
        folds lack their level. No criterion is scored on those cases.
    """

    scores: pd.DataFrame
    folds: pd.DataFrame
    assignment: pd.Series
    trouble: pd.DataFrame
    predictions: pd.DataFrame
    case_counts: pd.Series
    _entry_predictions: Floats  # shape (entries of `assignment`, criteria, categories)
    _outcome: Outcome
    _criteria: tuple[Criterion | None, ...]  # None for a user's function, which may not pickle

    @property
    def has_scores(self) -> bool:
        """Whether any criterion has a finite deviance."""
        return bool(np.isfinite(self.scores["deviance"]).any())

    def summary(self) -> Summary:
        """Return the table of scores and any warnings."""
        return summarize_cross_validation(self.scores, self.trouble, int(self.case_counts.sum()))

    @property
    def calibrated(self) -> list[str]:
        """The labels of the criteria that have a `calibration`."""
        return list(self.scores["deviance"].dropna().index) * bool(self._outcome.quantity)

    def calibration(self, criterion: Any = None, *, bins: int = 10) -> pd.DataFrame:
        """Compare observed with predicted means, in quantile bins of the predictions.

        Parameters
        ----------
        criterion
            A cross-validated criterion or its label; by default, the first with predictions. With
            ``by="size"``, a size; by default, that of the lowest deviance.
        bins
            The number of bins. They have equal weight, apart from ties.

        Returns
        -------
        DataFrame
            One row per bin: its `n` rows, their mean `predicted` and `observed`, and `conf_low` and
            `conf_high`, the 95% limits of `observed`. Each category has separate bins, identified
            by `level`.
        """
        column = list(self.scores.index).index(self._resolve_label(criterion))
        predicted, counts = self._entry_predictions[:, column], self.case_counts.to_numpy()
        bins = validate_integer("bins", bins, minimum=1)
        return build_calibration_table(self._outcome, predicted, counts, bins)

    @property
    def _is_by_size(self) -> bool:
        return self.scores.index.name == "size"

    def _resolve_label(self, criterion: Any) -> Any:
        labels, valid_labels = list(self.scores.index), self.scores["deviance"].dropna().index
        if self._is_by_size:
            if criterion is None and len(valid_labels):
                return self.scores["deviance"].idxmin()
            if not pd.api.types.is_integer(criterion) or criterion not in valid_labels:
                sizes = ", ".join(map(str, valid_labels))
                raise CmcError(f"criterion must be one of the sizes {sizes}, not {criterion!r}")
            return criterion
        criterion = criterion.name if isinstance(criterion, Penalty) else criterion
        if criterion is None:
            label = next(iter(valid_labels), labels[0])
        elif isinstance(criterion, str) and criterion in labels:
            label = criterion
        else:
            requested = resolve_criterion(criterion)
            # The string "cmc" specifies no alpha, so it matches the first CMC.
            if isinstance(criterion, str) and isinstance(requested, CMC):
                requested = next((c for c in self._criteria if isinstance(c, CMC)), requested)
            if requested not in self._criteria:
                raise CmcError(
                    f"{requested.format_label('')} was not cross-validated; choose among "
                    f"{', '.join(labels)}, or add it to criteria="
                )
            label = labels[self._criteria.index(requested)]
        if label not in valid_labels:
            raise CmcError(
                f"{label} selected no model in at least one fold; pass another criterion"
            )
        return label

    def plot(
        self, kind: str = "deviance", *, criterion: Any = None, bins: int = 10, ax: Canvas = None
    ) -> Axes:
        """Draw with matplotlib, on `ax` if given, and return the Axes.

        Parameters
        ----------
        kind : {"deviance", "calibration"}
            The criteria's deviances, best first, with the standard errors of their differences; or
            the `calibration` of one `criterion`, with `bins` bins.
        """
        if validate_option("kind", kind, ("deviance", "calibration")) == "calibration":
            label, outcome = self._resolve_label(criterion), self._outcome
            table, scores = self.calibration(label, bins=bins), self.scores.loc[label]
            values = (
                f"{name} {scores[key]:.4g}" for key, name in SCORE_NAMES.items() if key in scores
            )
            title = f"Calibration of {'size ' * self._is_by_size}{label}\n{', '.join(values)}"
            axes = plot_calibration(table, title, outcome.quantity, outcome.is_ratio, ax)
            axes.set_xlabel(f"{axes.get_xlabel()}, out of fold")
            return axes
        if not self.has_scores:
            raise CmcError("there is nothing to plot: no criterion has a finite deviance")
        return (plot_deviance_by_size if self._is_by_size else plot_cross_validation)(
            self.scores, ax
        )


def cross_validate(
    selector: Selector,
    criteria: Sequence[Criterion],
    index: pd.Index,
    folds: Any,
    *,
    seed: Any,
    options: SearchOptions,
    by_size: bool = False,
) -> CrossValidation:
    """Repeat the selection with each fold held out. `index` labels the rows of `selector`."""
    labels = build_criterion_index(criteria, selector.likelihood)
    sizes = np.flatnonzero(np.isfinite(selector.ml_set.loss)).tolist() if by_size else []
    if by_size:
        # The search proves every size, so the criterion only orders its work.
        labels, criteria = pd.Index(sizes, name="size"), [BIC()]
    has_weight = selector.obs.weights > 0
    problem = selector.take_rows(has_weight, criteria=criteria)
    cases = Cases(problem.likelihood)
    if pd.api.types.is_list_like(folds, allow_sets=False):
        fold_codes, names = pd.factorize(_parse_fold_labels(folds, index, has_weight), sort=True)
        if (pd.Series(fold_codes).groupby(problem.obs.blocks).nunique() > 1).any():
            raise CmcError(
                "folds must assign all rows of a group to one fold; pass an integer fold count"
            )
        assignment = FoldAssignment.from_folds(fold_codes, cases)
    else:
        fold_count = validate_integer("folds", folds, minimum=2)
        assignment = _assign_random_folds(problem, cases, fold_count, seed)
        names = np.arange(fold_count)
    scorer = selector.likelihood.make_fold_scorer()
    evaluator = scorer.fix_nuisance_parameters(selector.submodel_fitter.get_full_estimate)
    make_fold = partial(Fold, problem, take_rows(evaluator, has_weight), assignment)
    task = partial(_score_fold, problem, make_fold, options.time_limit, sizes)
    results = run_tasks(task, range(len(names)), "Cross-validation", options)
    runs = [fold.run for fold in results]
    deviances = np.array([fold.deviances for fold in results])
    scored = np.array([assignment.counts[fold.rows].sum() for fold in results])

    warning_table = build_warning_table(runs, "fold").set_axis(pd.Index(names, name="fold"))
    fold_sizes = np.bincount(assignment.folds, assignment.counts).astype(np.int64)
    warning_table["unscored"] = fold_sizes - scored
    if not scored.any():
        raise CmcError(
            "no held-out row can be predicted, because each has a level that the other folds "
            "lack; remove the variable that defines the folds from the formula"
        )
    rows = [
        (
            name,
            label,
            size,
            None if units is None else TermTuple(selector.space.get_labels(units)),
            value,
            n,
        )
        for name, run, values, n in zip(names, runs, deviances, scored, strict=True)
        for label, size, units, value in zip(labels, run.sizes, run.units, values, strict=True)
    ]
    by_fold = pd.DataFrame(rows, columns=["fold", "criterion", "size", "terms", "deviance", "n"])
    used = scored > 0
    scores = _summarize_deviances(deviances[used], scored[used]).set_axis(labels)
    scores["mean_size"] = np.array([run.sizes for run in runs], dtype=float)[used].mean(axis=0)
    weights = cases.compute_weights(assignment.rows, assignment.counts)
    outcome = take_rows(problem.likelihood, assignment.rows, weights).make_fold_scorer().outcome
    predicted, accuracy = _pool_predictions(outcome, results)
    columns = labels
    if outcome.levels:
        columns = pd.MultiIndex.from_product([labels, outcome.levels], names=[labels.name, "level"])
    entry_index = index[has_weight][assignment.rows]
    return CrossValidation(
        scores.assign(**accuracy.set_axis(labels)),
        by_fold.astype({"size": "Int64"}),
        pd.Series(names[assignment.folds], entry_index, name="fold"),
        warning_table,
        pd.DataFrame(_average_by_row(predicted, assignment), index[has_weight], columns),
        pd.Series(assignment.counts, entry_index, name="case_count"),
        predicted,
        outcome,
        tuple(None if isinstance(criterion, Penalty) else criterion for criterion in criteria),
    )


def _average_by_row(predicted: Floats, assignment: FoldAssignment) -> Floats:
    """Average `predicted`, which has a row per `assignment` entry, over each row's scored cases."""
    predicted = predicted.reshape(len(predicted), -1)
    if len(predicted) == assignment.rows[-1] + 1:
        return predicted
    counts = np.where(np.isnan(predicted), 0.0, assignment.counts[:, None])
    totals = sum_by_group(assignment.rows, np.where(counts > 0, predicted, 0) * counts)
    with np.errstate(invalid="ignore"):
        return totals / sum_by_group(assignment.rows, counts)


def _assign_random_folds(selector: Selector, cases: Cases, folds: int, seed: Any) -> FoldAssignment:
    """Assign cases or groups to random folds of equal size (within 1), stratified by response."""
    obs, strata = selector.obs, selector.likelihood.make_fold_scorer().stratification_values
    if folds > (count := int(cases.block_counts.sum())):
        unit = "observations" if obs.groups is None else "groups"
        raise CmcError(f"folds={folds} exceeds the number of {unit}, {count}; use fewer folds")
    rng = make_random_generator(seed)
    if cases.has_repeats:
        strata = None if strata is None else strata[np.unique(obs.blocks, return_index=True)[1]]
        parts = partition_counts(rng, cases.block_counts, strata, folds)
        return FoldAssignment.from_counts(part[obs.blocks] for part in parts)
    order = rng.permutation(obs.n)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    order = cases.sort_by_stratum(order)
    return FoldAssignment.from_folds(assign_round_robin(order, obs.blocks, folds), cases)


def _parse_fold_labels(folds: Any, index: pd.Index, has_weight: Mask) -> NDArray[Any]:
    if isinstance(folds, pd.Series) and not folds.index.equals(index):
        if not (folds.index.is_unique and index.isin(folds.index).all()):
            raise CmcError("folds must have the data's index, without duplicates, or be an array")
        folds = folds.loc[index]
    # np.asarray would convert a missing label among strings to "nan".
    values = [folds] if isinstance(folds, pd.DataFrame | Mapping) else list(folds)
    if not all(map(pd.api.types.is_scalar, values)):
        raise CmcError("folds must contain one scalar label per row, not lists or a table")
    if len(values) != len(index):
        raise CmcError(
            f"folds has {len(values)} labels for the {len(index)} rows in use; pass one label per "
            "row, or a Series with the data's index, which is aligned to the rows in use"
        )
    labels = pd.Series(values).to_numpy()[has_weight]
    if pd.isna(labels).any() or len(pd.unique(labels)) < 2:
        raise CmcError("folds must have no missing labels and at least 2 distinct labels")
    return labels


class _FoldResult(NamedTuple):
    """One fold's selection, its scored entries, and each criterion's deviance and predictions."""

    run: RunResult
    rows: NDArray[np.intp]
    deviances: Sequence[float]
    predictions: Sequence[Floats | float]


def _score_fold(
    problem: Selector,
    make_fold: Callable[[int], Fold],
    time_limit: float | None,
    sizes: Sequence[int],
    index: int,
) -> _FoldResult:
    fold = make_fold(index)
    run = run_selection(lambda: fold.training, problem, time_limit, not sizes, max_sizes=sizes)
    results: dict[Any, tuple[float, Floats | float]] = {None: (np.nan, np.nan)}
    scored = np.zeros_like(fold.held_out)
    if not run.failure:
        training, scorer = fold.training, fold.search.likelihood.make_fold_scorer()
        fits = [(units, training.fit_units(units)) for units in set(run.units) if units is not None]
        scores, scored = fold.score_fits(fits)
        for (units, fit), score in zip(fits, scores, strict=True):
            x, fixed = fold.build_matrix(units), scorer.fix_level_effects(fit)
            layout = training.likelihood.coefficients([""] * x.shape[1], problem.space.intercept)
            outcome, parameters = fixed.make_fold_scorer().outcome, Parameters(layout, fit.coef)
            results[units] = score, outcome.predict_held_out(parameters, x, scored)
    deviances, predictions = zip(*(results[units] for units in run.units), strict=True)
    return _FoldResult(run, fold.entries[scored[fold.held_out]], deviances, predictions)


def _pool_predictions(
    outcome: Outcome, results: Sequence[_FoldResult]
) -> tuple[Floats, pd.DataFrame]:
    """Return the predictions by row, criterion and category, and each criterion's scores."""
    shape = len(results[0].deviances), len(outcome.obs.y), len(outcome.levels) or 1
    predicted, scored = np.full(shape, np.nan), np.zeros(shape[1], dtype=bool)
    for fold in results:
        scored[fold.rows] = True
        for predictions, values in zip(predicted, fold.predictions, strict=True):
            predictions[fold.rows] = values
    # Score criteria with identical choices in every fold only once.
    choices = list(zip(*(fold.run.units for fold in results), strict=True))
    scores = {}
    for choice, predictions in dict(zip(choices, predicted, strict=True)).items():
        has_missing = np.isnan(predictions[scored]).any()
        filled = np.nan_to_num(predictions) if has_missing else predictions
        statistics = outcome.compute_scores(filled, scored)
        scores[choice] = dict.fromkeys(statistics, np.nan) if has_missing else statistics
    return predicted.transpose(1, 0, 2), pd.DataFrame([scores[choice] for choice in choices])


# An observation of probability 0 gives an infinite deviance and a NaN standard error.
@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _summarize_deviances(deviances: Floats, n: NDArray[np.intp]) -> pd.DataFrame:
    """Compute means and standard errors from `deviances[fold, criterion]` and fold sizes `n`."""
    best, table = np.argsort(deviances.sum(axis=0) / n.sum())[0], {}
    for mean_name, error_name, sums in (
        ("deviance", "std_error", deviances),
        ("difference", "difference_se", deviances - deviances[:, [best]]),
    ):
        mean = sums.sum(axis=0) / n.sum()
        variance = ((sums - np.outer(n, mean)) ** 2).sum(axis=0) / (len(n) - 1) * len(n)
        table[mean_name], table[error_name] = mean, np.sqrt(variance) / n.sum()
    return pd.DataFrame(table)
