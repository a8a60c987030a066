"""The observations of a categorical response."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.likelihoods.rows import Codes, Rows
from cmcformula.numerics.linalg import Floats

# The maximum number of response levels, which allows an integer score from 0 to 100.
MAX_LEVELS = 101


@dataclass(frozen=True)
class CategoryRows(Rows):
    """`y` is each row's index in `levels`, or -1 if its level has zero weight in the data.

    `classes` are the levels in the data's type. A resample retains its empty levels.
    """

    levels: tuple[str, ...]
    classes: tuple[Any, ...]

    @classmethod
    def from_design(cls, design: Design, name: str) -> Self:
        """Build the rows of `design`. `name` is the family's name in error messages."""
        label = design.response_label
        if design.response.ndim > 1:
            raise CmcError(
                f"the {name} family needs one column of categories, which {label} is not; reshape "
                "a table of counts to one row per category, with the counts as weights"
            )
        groups = design.categories
        has_weight = np.bincount(groups.codes, design.weights, len(groups.levels)) > 0
        levels = tuple(np.array(groups.levels, dtype=object)[has_weight])
        if len(levels) < 2:
            raise CmcError(
                f"the response {label} needs two or more levels, but the rows in use have only "
                f"{levels[0]!r}; check subset, the weights and the missing values"
            )
        if len(levels) > MAX_LEVELS:
            raise CmcError(
                f"the response {label} has {len(levels):,} levels, and the {name} family takes at "
                f"most {MAX_LEVELS}; merge the levels, as with cut(), or if it is a measurement "
                "or a count, use a family such as 'gaussian' or 'poisson'"
            )
        y = np.where(has_weight, has_weight.cumsum() - 1.0, -1.0)[groups.codes]
        classes = _parse_class_labels(levels, design.response_kind)
        return cls(y, design.weights, design.offset, levels, classes)

    @property
    def codes(self) -> Codes:
        return self.y.astype(np.intp)

    @cached_property
    def level_weights(self) -> Floats:
        """The total weight of each level."""
        return np.bincount(self.codes.clip(0), self.weights, len(self.levels))

    def drop_empty_levels(self) -> Self:
        present = np.flatnonzero(self.level_weights)
        levels, classes = (tuple(each[k] for k in present) for each in (self.levels, self.classes))
        y = np.searchsorted(present, self.y).astype(float)
        return replace(self, y=y, levels=levels, classes=classes)


def _parse_class_labels(levels: tuple[str, ...], kind: str) -> tuple[Any, ...]:
    """Convert labels to int or bool where possible, so predictions compare equal to the data."""
    if kind == "logical":
        return tuple(level == "TRUE" for level in levels)
    if kind == "whole":
        return tuple(int(float(level)) for level in levels)
    is_integer = all(s.removeprefix("-").isdecimal() and str(int(s)) == s for s in levels)
    return tuple(map(int, levels)) if is_integer and kind != "text" else levels
