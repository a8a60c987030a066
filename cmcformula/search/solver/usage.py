"""Runtime accounting for the scheduler, which runs the task with the lowest runtime / weight.

The accounting is independent of the time limit, so a search with a short limit is a prefix of one
with a longer limit, and proves what that one would have proven in the same time.
"""

from dataclasses import dataclass

import numpy as np

from cmcformula.numerics.linalg import Floats

_MIN_TIME_SLICE, _SLICE_GROWTH = 0.03, 0.25
# If remaining time / runtime exceeds _LONG_TASK_RATIO, runtime is multiplied by _LONG_TASK_WEIGHT.
_LONG_TASK_RATIO, _LONG_TASK_WEIGHT = 100.0, 10.0
# A proof is first estimated at this multiple of the probing work, then at each tripling of runtime.
_MIN_WORK_RATIO = 4
# The extra weight on the heuristics' runtime since their last improvement.
_STALL_WEIGHT = 1.5


@dataclass
class TaskUsage:
    """The runtime of one proof, and the latest estimate of its total runtime, in seconds."""

    runtime: float = 0.0
    work_units: float = 0.0
    estimated_total: float = np.nan
    estimated_at: float = 0.0
    cutoff: Floats | float = np.nan  # by size, at the time of the estimate
    next_revision: float = 0.0  # the elapsed time after which the estimate may be repeated

    @property
    def remaining_time(self) -> float:
        """The estimated remaining time in seconds, usually an underestimate; NaN if unknown."""
        return float(np.maximum(self.estimated_total - self.runtime, 0.5 * self.runtime))

    @property
    def is_long_running(self) -> bool:
        return self.remaining_time > _LONG_TASK_RATIO * self.runtime

    @property
    def weighted_runtime(self) -> float:
        weight = _LONG_TASK_WEIGHT if self.is_long_running else 1.0
        return weight * (self.runtime + _MIN_TIME_SLICE)

    @property
    def time_slice(self) -> float:
        return _MIN_TIME_SLICE + _SLICE_GROWTH * self.runtime

    def is_estimate_due(self, probing_work: float) -> bool:
        is_amortised = self.work_units >= _MIN_WORK_RATIO * probing_work
        return is_amortised and self.runtime >= 3 * self.estimated_at


@dataclass
class HeuristicUsage:
    """The runtime of the heuristics, in total and since they last improved an incumbent."""

    runtime: float = 0.0
    stall_time: float = 0.0

    @property
    def weighted_runtime(self) -> float:
        return _MIN_TIME_SLICE + self.runtime + _STALL_WEIGHT * self.stall_time

    @property
    def has_stalled(self) -> bool:
        return self.stall_time > 0.5 + 0.5 * self.runtime
