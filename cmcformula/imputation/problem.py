"""The input of the chained equations: incomplete columns, predictors, groups and response.

A missing value is imputed by choosing its *source*: the row whose observed value it takes. Arrays
here have a value for every row of the data.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.vectors import Vector
from cmcformula.imputation.responses import WorkingResponse
from cmcformula.numerics.linalg import Floats, Ints

MAX_INDICATORS = 50
# With fewer repeated observations than this, constancy within groups may be coincidental.
_MIN_REPEATS = 5

type Sources = Mapping[str, Ints]


class FeatureBlock(NamedTuple):
    """Predictor columns, which depend on the incomplete columns `names`.

    `encode` maps rows, and the sources of `names` in those rows, to an array (columns, rows).
    """

    names: frozenset[str]
    encode: Callable[[Ints, Sources], Floats]


class RowGroups(NamedTuple):
    """Groups of dependent rows, with the blocks that have a random slope in each."""

    name: str
    codes: Ints
    is_resampled_whole: bool
    slopes: Sequence[FeatureBlock] = ()


class IncompleteColumn(NamedTuple):
    """A column to impute, on the scale at which it is modelled."""

    vector: Vector
    sources: Ints  # -1 where the value is unknown
    group_index: int | None  # the grouping within which it is constant
    is_additive: bool  # whether it enters the analysis only as a main effect, on this scale
    # Sources after the data's rows, whose values in `vector` lie outside the observed range.
    extra_donors: Sequence[int] = ()


class OutcomeModel(Protocol):
    """The response of the analysis."""

    @property
    def is_conditional(self) -> bool:
        """Whether the analysis conditions on the total response of each group."""

    @property
    def is_nonlinear(self) -> bool:
        """Whether `build_features` gives biased imputations even for an additive column."""

    @property
    def min_sweep_count(self) -> int:
        """The fewest sweeps in which imputation under `make_response` converges."""

    def build_features(self, rows: Ints) -> Floats:
        """Return the columns that represent the response as a predictor."""

    def make_response(self, rows: Ints) -> WorkingResponse:
        """Return the response of a regression on all the feature blocks."""


class ImputationProblem(NamedTuple):
    """The first of `groupings` has random effects in every regression."""

    columns: Mapping[str, IncompleteColumn]
    blocks: Sequence[FeatureBlock]
    groupings: Sequence[RowGroups]
    outcome: OutcomeModel | None = None

    def needs_outcome_model(self, name: str) -> bool:
        """Return whether column `name` is imputed by the likelihood of the response."""
        outcome = self.outcome
        return outcome is not None and (outcome.is_nonlinear or not self.columns[name].is_additive)


def describe_column(
    name: str,
    vector: Vector,
    rows: Ints,
    groupings: Sequence[RowGroups],
    is_additive: bool = True,
) -> IncompleteColumn:
    """Describe column `name` on `rows`; if it is constant within groups, copy it within them."""
    values, sources = vector.values.reshape(-1), np.full(len(vector.values), -1)
    observed = rows[~np.isnan(values[rows])]
    if vector.is_labelled and is_identifier(values[observed]):
        raise CmcError(
            f"{name} cannot be imputed, because it looks like an identifier or free text "
            f"({len(np.unique(values[observed]))} different values in {len(observed)} rows); "
            "remove the column or its incomplete rows, or convert it if it holds numbers or dates"
        )
    sources[observed] = observed
    for index in sorted(range(len(groupings)), key=lambda i: groupings[i].codes.max()):
        codes = groupings[index].codes
        by_group = np.full(codes.max() + 1, -1)
        by_group[codes[observed]] = observed
        is_repeated = len(observed) - np.count_nonzero(by_group >= 0) >= _MIN_REPEATS
        if is_repeated and (values[by_group[codes[observed]]] == values[observed]).all():
            sources[rows] = np.where(sources[rows] < 0, by_group[codes[rows]], sources[rows])
            return IncompleteColumn(vector, sources, index, is_additive)
    return IncompleteColumn(vector, sources, None, is_additive)


def is_identifier(codes: Floats) -> bool:
    count = len(pd.unique(codes))
    return (count > 10 and 2 * count > len(codes)) or count == len(codes) > 5


def sort_groupings(groupings: Iterable[RowGroups], rows: Ints) -> list[RowGroups]:
    """Return those that pool some `rows`: first any with slopes, then by number of groups."""
    counted = [(len(np.unique(groups.codes[rows])), groups) for groups in groupings]
    counted.sort(key=lambda pair: (not pair[1].slopes, -pair[0]))
    return [groups for count, groups in counted if 1 < count < len(rows)]


def make_column_block(vector: Vector, name: str | None = None) -> FeatureBlock:
    """Return the block of one column. `name` is given if the column is incomplete.

    A factor has indicators for its most frequent levels after the first.
    """
    levels = None
    if vector.is_categorical:
        counts = vector.count_levels()
        levels = np.argsort(-counts, kind="stable")[1 : min(MAX_INDICATORS, (counts > 0).sum())]
    names = frozenset(() if name is None else [name])
    return FeatureBlock(names, partial(_encode_column, vector.values.reshape(-1), levels, name))


def _encode_column(
    values: Floats, levels: Ints | None, name: str | None, rows: Ints, sources: Sources
) -> Floats:
    values = values[None, rows if name is None else sources[name]]
    return values if levels is None else 1.0 * (values == levels[:, None])
