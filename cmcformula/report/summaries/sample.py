"""The sample size, in the conventional units of each model class."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """Counts over the rows of positive weight.

    `nobs` counts `unit`s: rows, events or the sum of the weights. `total_weight` is the sum of any
    frequency weights, and `group_count` the number of groups of dependent rows, or 0.
    """

    row_count: int
    nobs: float
    unit: str
    row_unit: str
    total_weight: float | None
    group_count: int

    @property
    def counts_events(self) -> bool:
        return self.unit != "observation"

    @property
    def is_unweighted(self) -> bool:
        """Whether each row is one unweighted observation, so that `nobs` is the row count."""
        return not self.counts_events and self.nobs == self.row_count and not self.total_weight

    def format_size(self) -> str:
        """Format as "228 observations with 165 events", or "1,681 observations in 72 rows"."""
        nobs = _format_count(self.nobs, self.unit)
        if not self.counts_events and self.nobs != self.row_count:
            return f"{nobs} in {_format_count(self.row_count, 'row')}"
        text = _format_count(self.row_count, self.row_unit)
        if self.total_weight:
            text += f" (total weight {self.total_weight:,.10g})"
        return f"{text} with {nobs}" if self.counts_events else text


def _format_count(count: float, noun: str) -> str:
    return f"{round(count, 2):,.15g} {noun}{'s' * (count != 1)}"
