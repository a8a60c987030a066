"""A DataFrame subclass with metadata attributes."""

import copy
from typing import Any, Self

import pandas as pd


class AnnotatedFrame(pd.DataFrame):
    """A DataFrame whose class and `_metadata` survive ``copy.copy`` and ``copy.deepcopy``.

    pandas operations return a base DataFrame, since the metadata may not apply to the result.
    """

    def __copy__(self, deep: bool = False) -> Self:
        duplicate = type(self)(self.copy(deep=deep))
        for name in self._metadata:
            setattr(duplicate, name, copy.copy(getattr(self, name)))
        return duplicate

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self.__copy__(deep=True)
