"""Maps the arrays of a statsmodels model back to the rows and columns of its data."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.evaluation.data import to_dataframe
from cmcformula.formula.parsing.syntax import make_name_node
from cmcformula.likelihoods.rows import Codes


class ResultData:
    """`table` is the data of `model`, and `indices` are the rows of it that `model` uses."""

    def __init__(self, model: Any) -> None:
        self.table = to_dataframe(model.data.frame)
        self.indices = _find_used_rows(model, self.table)

    def expand_values(self, values: Any) -> Any:
        """Expand `values` to all rows. An unused row repeats the first, so it is not missing."""
        sources = np.zeros(len(self.table), np.intp)
        sources[self.indices] = np.arange(len(self.indices))
        return np.asarray(values)[sources]

    def find_column(self, values: Any) -> str | None:
        """Return the label in formulas of a column that has `values` on the used rows."""
        values = np.asarray(values)
        for name, column in self.table.items():
            # Comparing the first row rules out most columns quickly.
            parts = (self.indices[:1], self.indices)
            if isinstance(name, str) and all(
                _is_equal(column.iloc[rows], values[: len(rows)]) for rows in parts
            ):
                return make_name_node(name).text
        return None

    def make_argument(self, values: Any) -> Any:
        """Return a column's label if possible, so that predictions can read it; else an array."""
        return self.find_column(values) or self.expand_values(values)

    def add_column(self, name: str, values: Any) -> str:
        """Add `values` to `table` under an unused variant of `name`, and return its label."""
        while name in self.table.columns:
            name += "_"
        self.table[name] = self.expand_values(values)
        return make_name_node(name).text

    def make_variable(self, name: str, values: Any) -> str:
        """Return the label of a column that has `values`, adding one as `name` if necessary."""
        return self.find_column(values) or self.add_column(name, values)


def _is_equal(column: pd.Series, values: Any) -> bool:
    if values.dtype.kind not in "fiub":
        return bool(column.notna().all() and column.tolist() == values.tolist())
    if not pd.api.types.is_numeric_dtype(column):
        return False
    # statsmodels stores the logarithm of an exposure, which exp() inverts only within rounding.
    tolerance = 4e-15 * (values.dtype.kind == "f")
    return bool(np.allclose(column.to_numpy(float, na_value=np.nan), values, tolerance, 0))


def _find_used_rows(model: Any, table: pd.DataFrame) -> Codes:
    indices, row_count = np.arange(len(table)), len(model.data.orig_exog)
    if len(table) != row_count:
        if table.index.is_unique:
            indices = table.index.get_indexer(model.data.orig_exog.index)
        elif dropped := getattr(model.data, "missing_row_idx", None):
            indices = np.setdiff1d(indices, dropped)
        else:
            names = [n for n in table if re.search(rf"\b{re.escape(str(n))}\b", model.formula)]
            indices = indices[table[names].notna().all(axis=1)]
    if len(indices) != row_count or (np.diff(indices, prepend=-1) <= 0).any():
        raise CmcError(
            "the rows of the result's data have changed since it was fitted; refit it, or call "
            "cmc(formula, data)"
        )
    return indices
