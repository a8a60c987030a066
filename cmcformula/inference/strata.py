"""The strata of a survey sample, and the within-stratum variation of its sampling units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.numerics.linalg import Floats, Ints


@dataclass(frozen=True, eq=False)
class SurveyStrata:
    """Sampling units are drawn with replacement within strata. An unstratified sample has one.

    `codes` has each row's stratum. `unit_counts` has each stratum's number of sampling units,
    including those with no row in use, whose score totals are 0. `collapsed_code` is the stratum
    that `take_rows` formed from strata with one unit, and `collapsed_factor` scales its variance.
    """

    codes: Ints
    unit_counts: Ints
    collapsed_code: int | None = None
    collapsed_factor: float = 1.0

    @property
    def is_stratified(self) -> bool:
        return len(self.unit_counts) > 1

    @property
    def corrections(self) -> Floats:
        """The factor of each stratum's sum of squares: n / (n - 1) for n units."""
        corrections = self.unit_counts / np.maximum(self.unit_counts - 1, 1)
        if self.collapsed_code is not None:
            corrections[self.collapsed_code] *= self.collapsed_factor
        return corrections

    def get_unit_strata(self, units: Ints) -> Ints:
        """Return the stratum of each unit, given each row's unit code."""
        strata = np.zeros(units.max(initial=-1) + 1, np.intp)
        strata[units] = self.codes
        return strata

    def take_rows(self, indices: NDArray[Any], units: Ints) -> SurveyStrata:
        """Return the strata of a resample, fold or holdout, whose rows have unit codes `units`.

        One unit gives no variance estimate, so the strata that have one are collapsed into a single
        stratum, which is conservative. If there is only one, it joins the smallest other stratum.
        """
        codes = self.codes[indices]
        counts = np.bincount(codes[np.unique(units, return_index=True)[1]])
        merged = np.flatnonzero(counts == 1)
        is_collapsed = len(merged) > 1
        if len(merged) == 1:
            merged = np.append(merged, np.where(counts > 1, counts, np.inf).argmin())
        targets = np.arange(len(counts))
        targets[merged] = len(counts)
        present, codes = np.unique(targets[codes], return_inverse=True)
        unit_counts = np.bincount(targets, counts).astype(np.intp)[present]
        return SurveyStrata(codes, unit_counts, len(present) - 1 if is_collapsed else None)

    def mark_replicate(self) -> SurveyStrata:
        """Return the strata of a Rao-Wu replicate, whose variance must estimate the sample's.

        A collapsed stratum has one unit of each pair at twice its weight, which doubles its sum of
        squares. The other strata need no factor.
        """
        return replace(self, collapsed_factor=0.5)

    def compute_deviations(self, totals: Floats, units: Ints) -> Floats:
        """Return D, where D'D is the estimated covariance of the sum of the units' `totals`."""
        strata, counts = self.get_unit_strata(units), self.unit_counts
        means = np.zeros((len(counts), totals.shape[1]))
        np.add.at(means, strata, totals)
        means /= counts[:, None]
        empty_counts = counts - np.bincount(strata, minlength=len(counts))
        scales = np.sqrt(self.corrections)[:, None]
        empty_deviations = means * np.sqrt(empty_counts)[:, None] * scales
        return np.vstack([(totals - means[strata]) * scales[strata], empty_deviations])

    def draw_replicate(self, rng: np.random.Generator, units: Ints) -> tuple[Ints, Floats]:
        """Draw n - 1 of each stratum's n units with replacement (Rao and Wu's bootstrap).

        Return each row's number of copies, and the factor n / (n - 1) for its weight. Drawing n
        would halve the variance with two units in a stratum. Units with no row are drawn too, and
        a draw that has only such units is repeated.
        """
        strata, counts = self.get_unit_strata(units), self.unit_counts
        used_counts = np.bincount(strata, minlength=len(counts))
        drawn_strata = np.repeat(np.arange(len(counts)), (counts - 1).clip(0))
        ranks = rng.integers(counts[drawn_strata])
        if not (has_rows := ranks < used_counts[drawn_strata]).any():
            return self.draw_replicate(rng, units)
        indices = ((used_counts.cumsum() - used_counts)[drawn_strata] + ranks)[has_rows]
        copies = np.bincount(np.argsort(strata, kind="stable")[indices], minlength=len(strata))
        return copies[units], (counts / (counts - 1).clip(1))[self.codes]

    def draw_units(
        self, rng: np.random.Generator, units: Ints, candidates: Ints, size: int
    ) -> Ints:
        """Draw `size` of the `candidates` without replacement, in proportion from each stratum."""
        shuffled, stratum_ranks = (
            rng.permutation(candidates),
            rng.permutation(len(self.unit_counts)),
        )
        order = np.argsort(stratum_ranks[self.get_unit_strata(units)[shuffled]], kind="stable")
        indices = (np.arange(size) * len(order) + rng.integers(len(order))) // size
        return shuffled[order[indices]]
