"""The elementwise mean of arrays that mostly agree."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cmcformula.numerics.linalg import Floats


def average_arrays(arrays: Iterable[Floats]) -> Floats:
    """Compute the mean of `arrays`. An element that is equal in all has no rounding error."""
    iterator = iter(arrays)
    first, count = next(iterator), 1
    total: Any = 0
    for values in iterator:
        total += np.subtract(values, first, out=np.zeros_like(first), where=values != first)
        count += 1
    return first + total / count if count > 1 else first
