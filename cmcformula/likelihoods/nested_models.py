"""Tests that constrain the coefficients of a larger model, and so require nested models."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.inference import (
    Columns,
    Inference,
    build_comparison_table,
    build_sequential_table,
)
from cmcformula.numerics.linalg import Floats, find_independent_columns
from cmcformula.report.formatting.anova_table import AnovaTable

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood

_ROW_FIELDS = ("y", "weights", "offset", "cluster_codes", "strata", "codes", "slopes")


def iterate_ordered_pairs[M: Fitted](models: Sequence[M]) -> Iterator[list[M]]:
    """Yield each consecutive pair of `models` in order of increasing rank."""
    return (sorted(pair, key=lambda model: model.estimate.rank) for pair in pairwise(models))


def is_nested(smaller: Fitted, larger: Fitted, likelihood: Likelihood) -> bool:
    """Return whether the models' `obs` have equal `_ROW_FIELDS`, and `smaller` is in the column
    space of `larger` under `likelihood`. A field that both lack counts as equal."""
    first, second = smaller.obs, larger.obs
    if not all(np.array_equal(getattr(first, n, 0), getattr(second, n, 0)) for n in _ROW_FIELDS):
        return False
    both = np.hstack([larger.matrix.values, smaller.matrix.values])
    is_independent = find_independent_columns(likelihood.factor(both, False)[:, :-1])
    return not is_independent[larger.matrix.values.shape[1] :].any()


class NestedPairInference[M: Fitted](Inference[M], ABC):
    """Builds the tables of anova, drop1 and add1 from tests of pairs of model matrices."""

    _title: str

    @abstractmethod
    def _validate_nesting(self, smaller: Fitted, larger: Fitted) -> None:
        """Raise a CmcError unless `smaller` can be tested within `larger`."""

    @abstractmethod
    def _test_pairs(self, pairs: Iterable[Sequence[Floats]], test: str | None) -> Columns:
        """Test each smaller model matrix within its larger one. The first row is all NaN."""

    def test_sequential_terms(self, test: str | None) -> AnovaTable:
        matrix, term_count = self.model.matrix, len(self.model.design.terms)
        nested = (matrix.values[:, matrix.assign < count] for count in range(term_count + 1))
        columns = self._test_pairs(pairwise(nested), test)
        return build_sequential_table(self._title, self.model, columns)

    def compare_models(self, others: Sequence[Fitted], test: str | None) -> AnovaTable:
        models: list[Fitted] = [self.model, *others]
        pairs = []
        for smaller, larger in iterate_ordered_pairs(models):
            self._validate_nesting(smaller, larger)
            pairs.append((smaller.matrix.values, larger.matrix.values))
        return build_comparison_table(self._title, models, self._test_pairs(pairs, test))

    def test_single_terms(
        self, kind: str, matrices: Iterable[Floats], test: str | None, k: float
    ) -> Columns:
        x, is_deletion = self.model.matrix.values, kind == "deletions"
        pairs = ((matrix, x) if is_deletion else (x, matrix) for matrix in matrices)
        return self._test_pairs(pairs, test or "auto")
