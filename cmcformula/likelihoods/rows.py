"""The per-row data of a likelihood, other than the predictors."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.inference.strata import SurveyStrata
from cmcformula.numerics.linalg import Floats

type Mask = NDArray[np.bool_]
type Codes = NDArray[np.intp]


@dataclass(frozen=True)
class RobustSpec:
    """The options of a sandwich covariance. The clusters themselves are `Rows.groups`."""

    is_explicit: bool = False  #: Whether the call had robust=True, which `Fit.update` passes on.
    strata: SurveyStrata | None = None  #: The strata of a survey; one, if it is not stratified.

    @property
    def is_survey(self) -> bool:
        """Whether the weights are sampling weights."""
        return self.strata is not None


@dataclass(frozen=True)
class Rows:
    """Response, prior weights and offset. Any array that a subclass adds is also indexed by row.

    `groups` has 0-based codes of the sets of rows that resampling and holdout never split; it is
    None if the rows are independent. `crossed_clusters` has a column of codes for each dimension
    of a multi-way clustering, and `groups` is then the first of them. `robust` is None unless
    the covariance is a sandwich.
    """

    y: Floats
    weights: Floats
    offset: Floats
    groups: Codes | None = field(default=None, kw_only=True)
    crossed_clusters: Codes | None = field(default=None, kw_only=True)
    robust: RobustSpec | None = field(default=None, kw_only=True)

    def take(self, indices: NDArray[Any]) -> Self:
        """Select rows by index or mask. Each repeat of a group becomes a separate group."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        arrays = {name: v[indices] for name, v in values.items() if isinstance(v, np.ndarray)}
        if self.groups is not None:
            arrays["groups"] = renumber_repeats(self.groups, indices)
        if (robust := self.robust) and robust.strata:
            units = arrays.get("groups", np.arange(len(arrays["y"])))
            if self.is_whole_sample(indices):
                strata = replace(robust.strata, codes=robust.strata.codes[indices])
            else:
                strata = robust.strata.take_rows(indices, units)
            robust = replace(robust, strata=strata)
        return replace(self, **arrays, robust=robust)

    def is_whole_sample(self, indices: NDArray[Any]) -> bool:
        """Return whether `indices` selects exactly the rows with positive weight, in order."""
        return np.array_equal(np.arange(len(self.y))[indices], np.flatnonzero(self.weights))

    @property
    def n(self) -> int:
        """The number of rows with positive weight."""
        return int(np.count_nonzero(self.weights))

    def drop_zero_weights(self) -> Self:
        """Return the rows with positive weight."""
        return self if self.weights.all() else self.take(self.weights > 0)

    @property
    def blocks(self) -> Codes:
        """Each row's group, or its index if the rows are independent."""
        if self.crossed_clusters is not None:
            raise CmcError(
                "bootstrap, cross-validation, c='cv' and holdout resample independent groups of "
                "rows, but the dimensions of cluster= are crossed: whole clusters of one share "
                "the clusters of another. Resample a selection that is clustered on one "
                "dimension, with the other as a kept factor"
            )
        return np.arange(len(self.y)) if self.groups is None else self.groups

    @property
    def survey_strata(self) -> SurveyStrata | None:
        """The strata of a survey that has several."""
        strata = self.robust and self.robust.strata
        return strata if strata and strata.is_stratified else None

    @property
    def cluster_codes(self) -> list[Codes]:
        """The codes of each dimension of clustering; `blocks` unless there are several."""
        return [self.blocks] if self.crossed_clusters is None else list(self.crossed_clusters.T)


def renumber_repeats(codes: Codes, indices: NDArray[Any]) -> Codes:
    """Return the `codes` at `indices`, renumbered so that each repeat of a row has a new code."""
    rows = pd.Series(np.arange(len(codes))[indices])
    repeat = rows.groupby(rows).cumcount().to_numpy()
    return np.unique(repeat * (codes.max(initial=0) + 1) + codes[rows], return_inverse=True)[1]


def is_whole(values: Floats) -> bool:
    """Return whether every value is an integer, within a relative rounding error."""
    return bool((np.abs(values - np.rint(values)) <= 1e-12 * np.abs(values)).all())
