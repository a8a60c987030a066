"""The estimates, intervals and tests of a table's rows, on the scale of the linear predictor."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd

from cmcformula.formula.design.level_coding import list_column_parts
from cmcformula.likelihoods import coefficient_groups as groups
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.infinite_coefficients import find_infinite_coefficients
from cmcformula.likelihoods.rows import Mask
from cmcformula.models.tables.blocks import TableRow, TermBlock
from cmcformula.numerics.linalg import Floats


class ContrastInference(Protocol):
    """Intervals and tests that account for the selection of `model`."""

    model: Fitted
    is_adjusted: bool

    @property
    def note(self) -> str: ...

    def replace_model(self, model: Fitted) -> ContrastInference: ...

    def compute_contrasts(self, contrasts: Floats, level: float) -> pd.DataFrame: ...

    def test_contrasts(self, contrasts: Floats) -> float: ...


class RowEstimator:
    """Reads rows from a treatment-coded `model`, with its own intervals of `method`."""

    def __init__(self, model: Fitted, level: float, method: str) -> None:
        self.model, self._level, self._method = model, level, method
        #: The names of the tests that `test_block` has used, in order.
        self.test_names: dict[str, None] = {}
        self._columns, self._is_infinite = (
            groups.get_columns(model),
            find_infinite_coefficients(model),
        )
        self._parts = list_column_parts(model.design.spec.fixed)
        self._indices = {
            (frozenset(self._parts[c.column]), c.y_level): index
            for index, c in enumerate(model.layout.coefficients)
            if c.column is not None
        }
        self._reference_cells = self._find_reference_cells()
        # As in R, the model is read as if it lacked the terms that are entirely aliased.
        estimable_terms = [-1, *model.layout.term_indices[model.is_estimable]]
        is_omitted = ~np.isin(model.matrix.assign, estimable_terms)
        is_omitted[self._reference_cells] = True
        self._dependent_sets = groups.find_dependent_sets(model, is_omitted)
        is_dependent = np.isin(self._columns, [*s for s in self._dependent_sets])
        self._is_aliased = ~model.is_estimable | is_dependent

    def _find_reference_cells(self) -> list[int]:
        """Find the column that the fit omits from each term with an indicator for every cell."""
        model, cells = self.model, {}
        for column in self._columns[~model.is_estimable].tolist():
            parts, index = self._parts[column], model.matrix.assign[column]
            is_cell = len(parts) > 1 and not any(part.is_reduced for part in parts)
            is_cell = is_cell and len(parts) == len(model.design.terms[index].factors)
            if is_cell and model.matrix.values[:, column] @ model.obs.weights:
                cells[index] = column
        return list(cells.values())

    def read_row(self, row: TableRow, y_level: str | None) -> tuple[float, float, float, str]:
        """Return the estimate, its limits, and the row's status."""
        index = self._indices.get((row.key, y_level))
        if row.status == "reference" or (
            not row.status and index is not None and self._columns[index] in self._reference_cells
        ):
            return 0.0, np.nan, np.nan, "reference"
        if row.status or index is None or self._is_aliased[index]:
            return np.nan, np.nan, np.nan, row.status or "aliased"
        low, high = self._limits[index]
        if not self._is_infinite[index]:
            return self.model.estimate.coef[index], low, high, ""
        if self._method != "profile" or np.isfinite(low) == np.isfinite(high):
            return np.nan, np.nan, np.nan, "separated"
        return low + high, low, high, "separated"

    def get_coefficient_name(self, row: TableRow, y_level: str | None) -> str:
        """Return the name of the row's coefficient; "" if it has none."""
        index = self._indices.get((row.key, y_level))
        return "" if index is None or row.status else self.model.layout.names[index]

    @cached_property
    def _limits(self) -> Floats:
        return groups.compute_valid_intervals(self.model, self._level, self._method)

    def test_block(self, block: TermBlock) -> float:
        """Compute the p-value of all the coefficients of `block`; NaN if it has no valid test."""
        model = self.model
        terms = [model.design.find_term(term.label) for term in block.terms]
        mask, assign = np.isin(model.layout.term_indices, terms), np.asarray(model.matrix.assign)
        # The block is confounded if it determines a column of another term.
        is_inside = [np.isin(assign[columns], terms) for columns in self._dependent_sets]
        is_confounded = any(flags.any() and not flags[-1] for flags in is_inside)
        if is_confounded or not (block.is_tested and (mask := mask & model.is_estimable).any()):
            return np.nan
        return self._test_mask(mask)

    def _test_mask(self, mask: Mask) -> float:
        is_infinite = bool(self._is_infinite[mask].any())
        p_value, name = groups.compute_joint_p_value(self.model, mask, self._method, is_infinite)
        self.test_names |= {} if np.isnan(p_value) else {name: None}
        return p_value


class SelectedRowEstimator(RowEstimator):
    """Takes the intervals and tests from `adjusted`, whose model `model` recodes."""

    def __init__(self, model: Fitted, level: float, adjusted: ContrastInference) -> None:
        super().__init__(model, level, "adjusted")
        self._adjusted, original = adjusted, adjusted.model
        self._recoding = None if original is model else groups.compute_recoding(original, model)

    def _build_contrasts(self, mask: Mask) -> Floats:
        if self._recoding is not None:
            return self._recoding[mask]
        return (np.flatnonzero(mask)[:, None] == np.arange(len(mask))).astype(float)

    @cached_property
    def _limits(self) -> Floats:
        mask = self.model.layout.is_displayed & ~self._is_aliased & (self._columns >= 0)
        table = self._adjusted.compute_contrasts(self._build_contrasts(mask), self._level)
        limits = np.full((len(mask), 2), np.nan)
        limits[mask] = table[["conf_low", "conf_high"]]
        return limits

    def _test_mask(self, mask: Mask) -> float:
        return self._adjusted.test_contrasts(self._build_contrasts(mask))


def tabulate_estimates(
    estimators: Sequence[RowEstimator], blocks: Sequence[TermBlock], y_levels: Sequence[str | None]
) -> pd.DataFrame:
    """Tabulate each block with its estimator, for each of `y_levels` in turn."""
    pairs = list(zip(estimators, blocks, strict=True))
    p_values = [estimator.test_block(block) for estimator, block in pairs]
    records = [
        (*estimator.read_row(row, y_level), p_value)
        for y_level in y_levels
        for (estimator, block), p_value in zip(pairs, p_values, strict=True)
        for row in block.rows
    ]
    table = pd.DataFrame(
        records, columns=["estimate", "conf_low", "conf_high", "status", "p_value"]
    )
    numbers = ["estimate", "conf_low", "conf_high", "p_value"]
    return table[[*numbers, "status"]].astype(dict.fromkeys(numbers, float))
