"""The time limit, worker count and progress display of a search."""

import math
import time
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from cmcformula.arguments import MAX_COUNT, is_number
from cmcformula.errors import CmcError


@dataclass(frozen=True)
class SearchOptions:
    """The validated arguments `time_limit`, `n_jobs` and `progress`."""

    time_limit: float | None
    n_jobs: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        limit: Any = self.time_limit
        is_unlimited = limit is None or (isinstance(limit, float) and limit == math.inf)
        if not (is_unlimited or (is_number(limit) and limit >= 0)):
            raise CmcError(
                f"time_limit must be a number of seconds, or None for no limit, not {limit!r}"
            )
        object.__setattr__(self, "time_limit", None if is_unlimited else float(limit))
        is_integer = isinstance(n_jobs := self.n_jobs, Integral) and not isinstance(n_jobs, bool)
        if not (n_jobs is None or (is_integer and 0 < abs(int(n_jobs)) <= MAX_COUNT)):
            raise CmcError(
                f"n_jobs must be a number of workers, or -1 or None for every core, not {n_jobs!r}"
            )
        if not (self.progress is None or isinstance(self.progress, bool)):
            raise CmcError(f"progress must be True, False or None, not {self.progress!r}")

    def compute_remaining_time(self, started: float) -> float | None:
        """Return max(`time_limit` - seconds elapsed, 0). `started` is a `perf_counter` value."""
        if self.time_limit is None:
            return None
        return max(self.time_limit - (time.perf_counter() - started), 0.0)

    def allot_time_fraction(self, started: float, fraction: float = 1) -> SearchOptions:
        """Return a copy whose `time_limit` is `fraction` of the time remaining since `started`."""
        remaining = self.compute_remaining_time(started)
        return replace(self, time_limit=remaining and remaining * fraction)
