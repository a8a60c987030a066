"""The table of a model average: averaged estimates, with importances in place of p-values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.models.tables.blocks import TableRow, TermBlock
from cmcformula.models.tables.builder import TableBuilder
from cmcformula.models.tables.estimates import RowEstimator

type ImportanceFunction = Callable[[Sequence[str]], float]


class AveragedRowEstimator(RowEstimator):
    """Reads rows from `estimates`: each coefficient of `full`, averaged, and its two limits."""

    def __init__(
        self, full: Fitted, level: float, estimates: pd.DataFrame, importance: ImportanceFunction
    ) -> None:
        super().__init__(full, level, "wald")
        self._limits = np.full((len(full.layout.names), 2), np.nan)
        self._estimates = estimates.loc[list(full.layout.names)].to_numpy()
        self._compute_importance = importance

    def read_row(self, row: TableRow, y_level: str | None) -> tuple[float, float, float, str]:
        if (result := super().read_row(row, y_level))[-1]:
            return result
        estimate, low, high = self._estimates[self._indices[row.key, y_level]]
        return (estimate, low, high, "") if low < high else (np.nan, np.nan, np.nan, "absent")

    def test_block(self, block: TermBlock) -> float:
        return self._compute_importance([term.label for term in block.terms])


class AverageTableBuilder(TableBuilder):
    """Tabulates averaged `estimates` in the layout of the `full` model."""

    def __init__(
        self,
        full: Fitted,
        estimates: pd.DataFrame,
        importance: ImportanceFunction,
        **options: Any,
    ) -> None:
        super().__init__(full, **options)
        if self._model is not full:
            raise CmcError(
                "an average's table requires an intercept and treatment contrasts; pass "
                "contrasts={name: 'contr.treatment'} to cmc for each ordered factor, or use tidy()"
            )
        self._estimator = AveragedRowEstimator(full, self._level, estimates, importance)

    def _tabulate_estimates(self, estimators: Sequence[RowEstimator]) -> pd.DataFrame:
        return super()._tabulate_estimates(estimators).rename(columns={"p_value": "importance"})

    def _describe_inference(self, crude_estimators: Sequence[RowEstimator]) -> Iterator[str]:
        yield "Intervals include the variation between the models."
        yield "Importance is the summed weight of the models that have the term, in any form."
        if (self._estimates["status"] == "absent").any():
            yield "A row marked 'absent' is in none of the models."
