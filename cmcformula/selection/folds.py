"""Fold assignment, and scoring of models on held-out rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from cmcformula.likelihoods.binding import take_rows
from cmcformula.likelihoods.cases import Cases
from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.pooled.estimate import split_estimate
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.averaging import average_arrays
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.selection.ml_search import MLSearch, Units


class FoldAssignment(NamedTuple):
    """Entry i puts `counts[i]` cases of row `rows[i]` in fold `folds[i]`. It is sorted by row."""

    rows: Codes
    folds: Codes
    counts: Ints

    @classmethod
    def from_folds(cls, folds: Codes, cases: Cases) -> FoldAssignment:
        """Build an assignment that puts all cases of row i in fold `folds[i]`."""
        rows = np.flatnonzero(cases.counts)
        return cls(rows, folds[rows], cases.counts[rows])

    @classmethod
    def from_counts(cls, counts_by_fold: Iterable[Ints]) -> FoldAssignment:
        """Build an assignment from each fold's array of case counts by row."""
        entries = []
        for fold, counts in enumerate(counts_by_fold):
            rows = np.flatnonzero(counts)
            entries.append((rows, np.full(len(rows), fold), counts[rows]))
        table = np.hstack(entries)
        return cls(*table[:, np.argsort(table[0], kind="stable")])


class Fold[S: MLSearch]:
    """Separates the cases of one fold from the training cases, which stay aggregated by row.

    Each row of `search` is either a training row or `held_out`, and `evaluator` scores those rows.
    The held-out rows are the fold's `entries` in the `assignment`, in order.
    """

    def __init__(
        self, search: S, evaluator: Likelihood, assignment: FoldAssignment, index: int
    ) -> None:
        cases, self.entries = Cases(search.likelihood), np.flatnonzero(assignment.folds == index)
        held_out = np.zeros_like(cases.counts)
        held_out[assignment.rows[self.entries]] = assignment.counts[self.entries]
        training, self.held_out = cases.counts - held_out, held_out > 0
        if training[self.held_out].any():
            rows = np.r_[np.flatnonzero(training), np.flatnonzero(held_out)]
            counts = np.r_[training[training > 0], held_out[held_out > 0]]
            weights = cases.compute_weights(rows, counts)
            search, evaluator = search.take_rows(rows, weights), take_rows(evaluator, rows, weights)
            self.held_out = np.arange(len(rows)) >= np.count_nonzero(training)
        self.search, self._evaluator = search, evaluator

    @cached_property
    def training(self) -> S:
        return self.search.take_rows(~self.held_out)

    @cached_property
    def _fitters(self) -> list[SubmodelFitter]:
        return self.search.submodel_fitter.list_imputations(self.held_out)

    def build_matrix(self, units: Units) -> Floats:
        """Build the model matrix of `units`; with imputations, the mean of theirs."""
        columns = self.search.space.get_columns(units)
        return average_arrays(fitter.build_matrix(columns) for fitter in self._fitters)

    def score_fits(self, fits: Sequence[tuple[Units, Estimate]]) -> tuple[Floats, Mask]:
        """Return the held-out deviances of `fits` to the training rows, and the scored rows.

        A row with a level unseen in training is scored for no model, since its prediction depends
        on the baseline; nor is a row with an imputed response. Deviances are means over any
        imputations.
        """
        scored, is_training = self.held_out.copy(), ~self.held_out
        for fitter in self._fitters[1:]:
            is_equal = fitter.likelihood.obs.y == self.search.obs.y
            scored &= is_equal.reshape(len(scored), -1).all(axis=1)
        if self.training.sizes.rank < self.search.sizes.rank:
            scorer = self.search.likelihood.make_fold_scorer()
            for units, fit in fits:
                x = self.build_matrix(units)
                scored = scorer.find_predictable_rows(x, fit, is_training, scored)
        deviances = np.zeros(len(fits))
        for fitter, *estimates in zip(
            self._fitters, *(split_estimate(fit) for _, fit in fits), strict=True
        ):
            scorer = replace(self._evaluator, obs=fitter.likelihood.obs).make_fold_scorer()
            for index, ((units, _), fit) in enumerate(zip(fits, estimates, strict=True)):
                x = fitter.build_matrix(self.search.space.get_columns(units))
                deviances[index] += scorer.compute_held_out_deviance(x, fit, is_training, scored)
        return deviances / len(self._fitters), scored


def assign_round_robin(order: Codes, blocks: Codes, fold_count: int) -> Codes:
    """Return each row's fold, assigning blocks round-robin as they first appear in `order`.

    A row whose block does not appear gets -1.
    """
    seen_blocks = pd.unique(blocks[order])
    block_folds = np.full(blocks.max() + 1, -1)
    block_folds[seen_blocks] = np.arange(len(seen_blocks)) % fold_count
    return block_folds[blocks]
