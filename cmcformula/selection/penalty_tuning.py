"""Cross-validation of the constant c of a ScaledPenalty."""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from cmcformula.criteria import ScaledPenalty
from cmcformula.errors import CmcError
from cmcformula.likelihoods.cases import Cases, count_round_robin, partition_counts
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.selection.folds import Fold, FoldAssignment, assign_round_robin
from cmcformula.selection.ml_search import MLSearch
from cmcformula.selection.options import SearchOptions

N_FOLDS = 10
# From 1/16 to 16, which is the smallest constant for which the risk bound holds.
CANDIDATE_CONSTANTS = 2.0 ** (np.arange(-16, 17) / 4)


class PenaltyTuner:
    """Searches each fold's training rows and scores the model that each candidate c selects by its
    held-out deviance. A fold that is not reached before the timeout contributes to no score."""

    def __init__(self, full_search: MLSearch) -> None:
        self._full_search, self._assignment = full_search, assign_folds(full_search)
        self._indices = range(int(self._assignment.folds.max()) + 1)
        self._folds: dict[int, Fold] = {}
        # By penalty class and fold: the deviance of each candidate c, and whether it is final.
        self.scores: dict[type[ScaledPenalty], dict[int, tuple[Floats, bool]]] = {}

    def _find_pending_folds(self, kinds: Container[type]) -> list[int]:
        """Find the folds without a final score for some class in `kinds`, unscored folds first."""
        tables = [table for kind, table in self.scores.items() if kind in kinds]
        pending = [i for i in self._indices if not all(i in t and t[i][1] for t in tables)]
        return sorted(pending, key=lambda index: all(index in table for table in tables))

    def is_proven(self, *kinds: type) -> bool:
        """Return whether c is final for the penalty classes `kinds` (by default, for all)."""
        return not self._find_pending_folds(kinds or self.scores)

    def search_folds(self, kinds: Sequence[type[ScaledPenalty]], options: SearchOptions) -> None:
        """Start or resume searching and scoring the folds, within `options.time_limit` in total."""
        started, kinds = time.perf_counter(), list(dict.fromkeys(kinds))
        self.scores = {kind: {} for kind in kinds} | self.scores

        def check_time() -> None:
            if options.compute_remaining_time(started) == 0:
                raise TimeoutError

        pending = self._find_pending_folds(kinds)
        with suppress(TimeoutError):
            for position, index in enumerate(pending):
                check_time()
                fold = self._folds.get(index) or self._add_fold(index)
                # Reserve one time slice for the fits that score the last fold.
                fraction = 1 / (len(pending) - position + 1)
                fold.training.advance_search(options.allot_time_fraction(started, fraction))
                for kind in kinds:
                    deviances = _compute_deviances(kind, fold, check_time)
                    self.scores[kind][index] = deviances, bool(fold.training.ml_set.proven.all())

    def _add_fold(self, index: int) -> Fold:
        search, scorer = self._full_search, self._full_search.likelihood.make_fold_scorer()
        evaluator = scorer.fix_nuisance_parameters(search.submodel_fitter.get_full_estimate)
        return self._folds.setdefault(index, Fold(search, evaluator, self._assignment, index))

    def choose_constant(self, kind: type[ScaledPenalty]) -> float:
        """Return the c that minimises held-out deviance; ties go to the c nearest the default."""
        scores = [deviances for _, (deviances, _) in sorted(self.scores[kind].items())]
        total = sum(scores, np.zeros(len(CANDIDATE_CONSTANTS)))
        nearest = np.argsort(np.abs(np.log(CANDIDATE_CONSTANTS / float(kind().c))), kind="stable")
        return float(CANDIDATE_CONSTANTS[min(nearest, key=total.__getitem__)])


def _compute_deviances(
    kind: type[ScaledPenalty], fold: Fold, check_time: Callable[[], None]
) -> Floats:
    training, fits = fold.training, []
    sizes = [kind(c).select_incumbent(training.ml_set).size for c in CANDIDATE_CONSTANTS.tolist()]
    if kind().get_unavailable_reason(training.dimensions) or None in sizes:
        return np.zeros(len(CANDIDATE_CONSTANTS))
    distinct, inverse = np.unique(np.array(sizes), return_inverse=True)
    for size in distinct:
        check_time()
        units = training.search.units[size]
        fits.append((units, training.fit_units(units, training.ml_set.loss[size])))
    return fold.score_fits(fits)[0][inverse]


def assign_folds(full_search: MLSearch) -> FoldAssignment:
    """Assign the sorted cases to folds round-robin, which balances the folds and makes them
    independent of row order.

    If most cases are duplicates, round-robin would make every fold a scaled copy of the data, on
    which the largest model always scores best, so they are partitioned randomly with a fixed seed.
    """
    obs, cases = full_search.obs, Cases(full_search.likelihood)
    if cases.block_counts.sum() < 3:
        unit = "observations" if obs.groups is None else "groups"
        raise CmcError(f"c='cv' requires at least 3 {unit}; pass a numeric c")
    order, is_duplicate = _sort_rows(full_search, obs.weights / cases.counts.clip(1))
    counts, rng = cases.counts[order], np.random.default_rng(0)
    ranks = pd.Index(order).get_indexer(pd.RangeIndex(len(cases.counts)))
    if obs.groups is not None or obs.survey_strata:
        if not cases.has_repeats:
            order = cases.sort_by_stratum(order)
            return FoldAssignment.from_folds(assign_round_robin(order, obs.blocks, N_FOLDS), cases)
        blocks = pd.unique(obs.blocks[order])
        ranks = pd.Index(blocks).get_indexer(obs.blocks)
        parts = partition_counts(rng, cases.block_counts[blocks], None, N_FOLDS)
    elif counts.sum() < 2 * np.count_nonzero(~is_duplicate):
        parts = (count_round_robin(counts, fold, N_FOLDS) for fold in range(N_FOLDS))
    else:
        strata = full_search.likelihood.make_fold_scorer().stratification_values
        strata = None if strata is None else strata[order]
        parts = _partition_duplicates(rng, counts, is_duplicate, strata)
    return FoldAssignment.from_counts(part[ranks] * (cases.counts > 0) for part in parts)


def _partition_duplicates(
    rng: np.random.Generator, counts: Ints, is_duplicate: Mask, strata: Floats | None
) -> Iterator[Ints]:
    """Yield each fold's part of the sorted rows' `counts`. A run of identical rows is partitioned
    as one cell, so a frequency table and its expansion have the same folds."""
    cell_starts, cells = np.flatnonzero(~is_duplicate), np.cumsum(~is_duplicate) - 1
    starts = counts.cumsum() - counts
    lower, totals = starts[cell_starts], np.add.reduceat(counts, cell_starts)
    cell_strata = None if strata is None else strata[cell_starts]
    for fold_counts in partition_counts(rng, totals, cell_strata, N_FOLDS):
        upper = lower + fold_counts
        yield (np.minimum(upper[cells], starts + counts) - np.maximum(lower[cells], starts)).clip(0)
        lower = upper


def _sort_rows(full_search: MLSearch, case_weights: Floats) -> tuple[Codes, Mask]:
    """Return the sorted indices of rows with positive weight, and whether each equals the previous.

    Ties in the response are broken by fitted value, which is invariant to the contrast coding, and
    then by the predictors.
    """
    obs, fitter = full_search.obs, full_search.submodel_fitter
    fitted = fitter.compute_fold_sort_key() if full_search.sizes.rank < obs.n else None
    rounded = [] if fitted is None else [np.round(fitted / (np.abs(fitted).max() or 1), 6)]
    # np.lexsort uses the last key as the primary key.
    keys = [obs.offset, case_weights, *rounded, *np.atleast_2d(obs.y.T)]
    order = np.lexsort(keys)
    is_tied = np.all([np.diff(key[order]) == 0 for key in keys], axis=0)
    # Sort the remaining ties by predictor; columns with more distinct values take precedence.
    tied = np.flatnonzero(np.r_[is_tied, False] | np.r_[False, is_tied])
    columns = sorted(full_search.x.T, key=lambda column: len(pd.unique(column)))
    runs = np.r_[0, np.cumsum(~is_tied)][tied]
    order[tied] = order[tied][np.lexsort([*(column[order[tied]] for column in columns), runs])]
    order = order[obs.weights[order] > 0]
    is_tied = np.all([np.diff(key[order]) == 0 for key in keys], axis=0)
    for column in columns:
        is_tied[is_tied] = column[order[1:][is_tied]] == column[order[:-1][is_tied]]
    return order, np.r_[False, is_tied]
