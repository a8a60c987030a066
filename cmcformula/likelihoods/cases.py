"""Sampling the cases that frequency weights count, in memory proportional to the row count."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import Codes, is_whole
from cmcformula.numerics.linalg import Floats, Ints

# numpy's hypergeometric sampler rejects larger populations.
_MAX_HYPERGEOMETRIC_TOTAL = 10**9 - 1
# Larger totals are not exact in floating point.
_MAX_CASE_TOTAL = 2**53


class Cases:
    """Each row's number of cases, and its block: the rows that resampling moves together.

    The rows of a block that have weight have equal `counts`. If weights do not count the units
    of resampling, every row with weight has a count of 1.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        obs, frequencies = likelihood.obs, get_frequency_weights(likelihood)
        self.counts: Ints = (obs.weights > 0).astype(np.int64)
        if (
            frequencies is not None
            and (obs.groups is None or likelihood.make_fold_scorer().weights_repeat_groups)
            and is_whole(frequencies)
            and frequencies.sum() <= _MAX_CASE_TOTAL
        ):
            self.counts = np.rint(frequencies).astype(np.int64)
        self.blocks, self.weights, self._strata = obs.blocks, obs.weights, obs.survey_strata
        self.has_repeats = bool((self.counts > 1).any())  # whether a row has several cases

    @cached_property
    def block_counts(self) -> Ints:
        """The number of copies of each block."""
        counts = np.zeros(self.blocks.max() + 1, np.int64)
        np.maximum.at(counts, self.blocks, self.counts)
        return counts

    def compute_weights(self, rows: Codes, counts: Ints) -> Floats:
        """Compute the prior weights of `counts` cases from each of `rows`."""
        return self.weights[rows] / self.counts[rows] * counts

    def draw_counts(self, rng: np.random.Generator, size: int, with_replacement: bool) -> Ints:
        """Draw a simple random sample of `size` copies of blocks; return each row's case count."""
        available = self.block_counts
        if with_replacement:
            drawn = rng.multinomial(size, available / available.sum())
        else:
            drawn = _draw_without_replacement(rng, available, size)
        return drawn[self.blocks] * (self.counts > 0)

    def draw_blocks(self, rng: np.random.Generator, size: int) -> Ints:
        """Draw `size` blocks without replacement, in proportion from any survey strata; return
        each row's case count."""
        candidates = np.flatnonzero(self.block_counts)
        if self._strata:
            drawn = self._strata.draw_units(rng, self.blocks, candidates, size)
        else:
            drawn = rng.permutation(candidates)[:size]
        return self.counts * np.isin(self.blocks, drawn)

    def draw_resample(
        self, rng: np.random.Generator, subsample: float | None
    ) -> tuple[Codes, Floats | None, Ints]:
        """Draw a bootstrap sample, or the fraction `subsample` without replacement.

        Return its row indices, its weights (None if unchanged), and each row's case count. Every
        row must have weight.
        """
        n, weights = int(self.block_counts.sum()), None
        size = n if subsample is None else max(round(subsample * n), 1)
        if self.has_repeats:
            counts = self.draw_counts(rng, size, with_replacement=subsample is None)
            return *self.pack_counts(counts), counts
        if not self._strata:
            blocks = rng.choice(n, size, replace=subsample is None)
            counts = np.bincount(blocks, minlength=n)[self.blocks]
        elif subsample is None:
            counts, factors = self._strata.draw_replicate(rng, self.blocks)
            weights = np.repeat(self.weights * factors, counts)
        else:
            counts = self.draw_blocks(rng, size)
        return np.repeat(np.arange(len(counts)), counts), weights, counts

    def sort_by_stratum(self, order: Codes) -> Codes:
        """Group the rows `order` by any survey stratum, so that folds divide each stratum."""
        return (
            order[np.argsort(self._strata.codes[order], kind="stable")] if self._strata else order
        )

    def pack_counts(self, counts: Ints) -> tuple[Codes, Floats]:
        """Return the row indices and weights of a bootstrap sample with these `counts`.

        A row drawn about k times as often as it occurs is repeated k times, as in the bootstrap of
        rows. That preserves the expected row count, which is the n of some classes' penalties.
        """
        drawn = np.flatnonzero(counts)
        copies = np.rint(counts[drawn] / self.counts[drawn]).astype(np.intp).clip(1)
        rows = np.repeat(drawn, copies)
        copy_index = np.arange(len(rows)) - np.repeat(copies.cumsum() - copies, copies)
        quotient, remainder = np.divmod(counts[rows], np.repeat(copies, copies))
        return rows, self.compute_weights(rows, quotient + (copy_index < remainder))


def get_frequency_weights(likelihood: Likelihood) -> Floats | None:
    """Return each row's number of cases, or None. With robust errors, a row is one observation."""
    return None if likelihood.obs.robust else likelihood.make_fold_scorer().frequency_weights


def partition_counts(
    rng: np.random.Generator, counts: Ints, strata: Floats | None, fold_count: int
) -> Iterator[Ints]:
    """Yield each fold's random part of `counts`. Fold sizes differ by at most 1, in each stratum
    and in total."""
    codes = np.zeros(len(counts)) if strata is None else strata
    members = [np.flatnonzero(codes == code) for code in np.unique(codes)]
    totals, remaining = np.array([counts[indices].sum() for indices in members]), counts.copy()
    for fold in range(fold_count):
        part = np.zeros_like(counts)
        for indices, size in zip(members, count_round_robin(totals, fold, fold_count), strict=True):
            part[indices] = _draw_without_replacement(rng, remaining[indices], size)
        part = remaining.copy() if fold == fold_count - 1 else part
        remaining -= part
        yield part


def count_round_robin(counts: Ints, fold: int, fold_count: int) -> Ints:
    """Return how many of each row's `counts` a round-robin assignment of cases puts in `fold`."""
    return np.diff((counts.cumsum() + fold_count - 1 - fold) // fold_count, prepend=0)


def _draw_without_replacement(rng: np.random.Generator, counts: Ints, size: int) -> Ints:
    total = int(counts.sum())
    if total > _MAX_HYPERGEOMETRIC_TOTAL:
        # The sample size is then approximate, with a relative error of about size ** -0.5.
        return rng.binomial(counts, min(size / total, 1))
    return rng.multivariate_hypergeometric(counts, min(size, total))
