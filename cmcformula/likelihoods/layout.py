"""The names of a model's coefficients, and the terms that they belong to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from cmcformula.formula import Term
from cmcformula.likelihoods.estimate import Coefficient
from cmcformula.likelihoods.rows import Codes, Mask

_MAX_LISTED_NAMES = 8
_MAX_DISPLAYED_KEPT_LEVELS = 10


@dataclass(frozen=True)
class CoefficientLayout:
    """`assign` has each column's term index; `kept_terms` are in every model of a selection."""

    coefficients: list[Coefficient]
    terms: Sequence[Term]
    assign: Codes
    kept_terms: tuple[str, ...] = ()

    @cached_property
    def names(self) -> list[str]:
        return [coefficient.label for coefficient in self.coefficients]

    @cached_property
    def term_labels(self) -> tuple[str, ...]:
        return tuple(term.label for term in self.terms)

    @cached_property
    def term_indices(self) -> Codes:
        """The term index of each coefficient; -1 for intercepts and thresholds."""
        columns = [-1 if c.column is None else c.column for c in self.coefficients]
        return np.append(self.assign, -1)[columns]

    @property
    def is_term_coefficient(self) -> Mask:
        return self.term_indices >= 0

    @cached_property
    def _omitted_counts(self) -> dict[int, int]:
        """The coefficient count, by term index, of each kept factor that is too long to print."""
        counts = Counter(self.term_indices.tolist())
        return {
            index: counts[index]
            for index, term in enumerate(self.terms)
            if term.factors
            and term.label in self.kept_terms
            and counts[index] > _MAX_DISPLAYED_KEPT_LEVELS
        }

    @property
    def is_displayed(self) -> Mask:
        """The mask of the coefficients in printouts and plots: terms not in `_omitted_counts`."""
        return ~np.isin(self.term_indices, list(self._omitted_counts))

    @property
    def displayed_names(self) -> list[str]:
        return list(compress(self.names, self.is_displayed))

    @property
    def omission_note(self) -> str:
        """A line with the label and coefficient count of each factor in `_omitted_counts`."""
        return "\n".join(
            f"{self.terms[index].label} is kept in every model ({count:,} coefficients, not shown)."
            for index, count in self._omitted_counts.items()
        )

    def format_columns(self, mask: Mask) -> str:
        """List the distinct column names of the coefficients in `mask`."""
        return format_names(dict.fromkeys(c.term for c in compress(self.coefficients, mask)))


def build_label_columns(coefficients: Sequence[Coefficient]) -> dict[str, Any]:
    """Build the columns of `tidy` that name the coefficients."""
    levels = [coefficient.y_level for coefficient in coefficients]
    terms = {"term": [coefficient.term for coefficient in coefficients]}
    return terms if set(levels) <= {None} else {"y_level": levels} | terms


def format_names(names: Iterable[str]) -> str:
    names = list(names)
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" * (len(names) > _MAX_LISTED_NAMES)
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
