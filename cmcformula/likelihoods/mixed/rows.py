"""The rows of a mixed model: their response, groups and random slopes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.formula import RandomTerm
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.mixed.random_effects.structure import RandomTermArrays
from cmcformula.likelihoods.rows import Codes, renumber_repeats
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class MixedRows(Observations):
    """`codes` has one column per random term, and `slopes` has `widths[i]` columns for term i.

    `groups`, the resampling unit, is the outermost grouping factor; among crossed factors, the one
    with the most levels. A term `is_nested` if each of its levels lies within one of `groups`.
    """

    codes: Codes
    slopes: Floats
    widths: tuple[int, ...]
    is_nested: tuple[bool, ...]
    description: str

    @classmethod
    def from_observations(cls, obs: Observations, random: Sequence[RandomTerm]) -> Self:
        codes = [term.codes for term in random]
        outermost = [
            a
            for a in codes
            if not any(_is_constant_within(a, b) and not _is_constant_within(b, a) for b in codes)
        ]
        groups = max(outermost, key=np.max)
        terms = ", ".join(f"({term.label}) for {len(term.levels):,} groups" for term in random)
        return cls(
            **{name: getattr(obs, name) for name in ("y", "weights", "offset", "trials")},
            codes=np.column_stack(codes),
            slopes=np.hstack([term.values for term in random]),
            widths=tuple(len(term.names) for term in random),
            is_nested=tuple(_is_constant_within(column, groups) for column in codes),
            description=f"the random term{'s' * (len(random) > 1)} {terms}",
            groups=groups,
        )

    @property
    def terms(self) -> list[RandomTermArrays]:
        slopes = np.split(self.slopes, list(accumulate(self.widths[:-1])), axis=1)
        return [RandomTermArrays(*pair) for pair in zip(self.codes.T, slopes, strict=True)]

    def take(self, positions: NDArray[Any]) -> Self:
        """Select rows. Each copy of a repeated group gets new levels, except in crossed terms."""
        rows = super().take(positions)
        if positions.dtype == bool or len(np.unique(positions)) == len(positions):
            return rows
        codes = [
            renumber_repeats(column, positions) if is_nested else column[positions]
            for column, is_nested in zip(self.codes.T, self.is_nested, strict=True)
        ]
        return replace(rows, codes=np.column_stack(codes))


def check_groups(obs: Observations, random: Sequence[RandomTerm], is_linear: bool) -> None:
    """Raise CmcError for a random term whose variances are not identifiable from the rows."""
    is_used = obs.weights > 0
    for term in random:
        codes, name = term.codes[is_used], term.group
        count, width = len(np.unique(codes)), len(term.names)
        if count == 1:
            raise CmcError(
                f"({term.label}) needs two or more groups, but every row in use has {name} = "
                f"{term.levels[codes[0]]}; remove the term, or use data with more groups"
            )
        if is_linear and count == obs.n:
            raise CmcError(
                f"each level of {name} has one row, so the variance of ({term.label}) is "
                "confounded with the residual variance; remove the term, or use coarser groups"
            )
        if count * width > obs.n - is_linear:
            raise CmcError(
                f"({term.label}) has {count * width:,} random effects for {obs.n:,} rows, too "
                f"many to identify their variances; use fewer slopes, as in (1 | {name})"
            )
        y = (obs.y - obs.offset)[is_used]
        if is_linear and "(Intercept)" in term.names and _is_constant_within(codes, y):
            raise CmcError(
                f"the response does not vary within the levels of {name}, so there is no residual "
                "variance; keep one row for each level, and remove the random term"
            )


def _is_constant_within(codes: Codes, values: NDArray[Any]) -> bool:
    """Return whether `values` is constant within each level of `codes`."""
    return bool((pd.Series(values).groupby(codes).transform("first") == values).all())
