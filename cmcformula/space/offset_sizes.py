"""Model sizes with a constant rank added, such as that of an absorbed factor."""

from collections.abc import Iterable, Sequence

from cmcformula.space.sizes import ModelSizes


class OffsetSizes(ModelSizes):
    """The `base` sizes, with `offset` added to the width of `unit`, which is in every model."""

    def __init__(self, base: ModelSizes, unit: int, offset: int) -> None:
        self._base, self._unit, self._offset = base, unit, offset
        self.rank, self.full_size = base.rank + offset, base.full_size + offset
        self.widths = [width + offset * (index == unit) for index, width in enumerate(base.widths)]
        self.is_wide, self.dependent_sets = base.is_wide, base.dependent_sets

    def compute_size(self, units: Iterable[int]) -> int:
        units = list(units)
        return self._base.compute_size(units) + self._offset * (self._unit in units)

    def compute_rank(self, columns: Sequence[int]) -> int:
        return self._base.compute_rank(columns) + self._offset
