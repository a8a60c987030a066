"""The cell type of a table's `terms` column."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class TermTuple(tuple[str, ...]):
    """A tuple of term labels that tables print as the right side of a formula."""

    __slots__ = ()

    def __str__(self) -> str:
        return " + ".join(self) or "1"

    def __getattr__(self, name: str) -> Any:
        # pandas formats a tuple by element unless hasattr(cell, "__next__"); then it calls str().
        # A class attribute would make this type an iterator for all other code.
        if name == "__next__":
            return None
        raise AttributeError(f"'TermTuple' object has no attribute {name!r}")


def build_terms_column(models: Iterable[Sequence[str] | None]) -> NDArray[np.object_]:
    """Build an object array with a TermTuple, or None, for each of `models`."""
    return np.fromiter((None if terms is None else TermTuple(terms) for terms in models), object)
