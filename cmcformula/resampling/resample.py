"""One bootstrap resample of a selection problem."""

from functools import cached_property

import numpy as np

from cmcformula.likelihoods.cases import Cases
from cmcformula.resampling.runs import RunResult, run_selection
from cmcformula.selection import Selector


class Resample:
    """A random draw of the cases or groups of `original`; `counts` has each row's case count."""

    def __init__(
        self, original: Selector, cases: Cases, subsample: float | None, rng: np.random.Generator
    ) -> None:
        self._original, self._cases = original, cases
        self._rows, self._weights, self.counts = cases.draw_resample(rng, subsample)

    @cached_property
    def selector(self) -> Selector:
        return self._original.take_rows(self._rows, self._weights)

    def select_models(
        self, time_limit: float | None, checks_separation: bool = True
    ) -> tuple[RunResult, bool]:
        """Return the RunResult, and whether a saturated selected model was discarded."""
        original, counts = self._original, self.counts
        run = run_selection(lambda: self.selector, original, time_limit, True, checks_separation)
        # Repeated rows inflate the residual df, so an interpolating model is always selected.
        n_distinct = int(np.minimum(counts, self._cases.counts).sum())
        saturated_size = n_distinct - original.space.intercept
        if n_distinct == counts.sum() or saturated_size not in run.sizes:
            return run, False
        sizes = tuple(None if k == saturated_size else k for k in run.sizes)
        units = tuple(None if k is None else u for k, u in zip(sizes, run.units, strict=True))
        return run._replace(sizes=sizes, units=units), True


def describe_drawn_unit(selector: Selector, cases: Cases) -> str:
    return "groups" if selector.obs.groups is not None else "cases" if cases.has_repeats else "rows"
