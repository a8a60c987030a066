"""Vector, the value type of formula expressions. Values are floats; NaN means missing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.formula.coding.contrasts import Contrast
from cmcformula.formula.coding.levels import format_level, sort_levels
from cmcformula.formula.coding.text_checks import format_items, validate_text
from cmcformula.numerics.linalg import Floats

LOGICAL_LEVELS = ("FALSE", "TRUE")
type VectorKind = Literal["number", "date", "logical", "text", "factor", "ordered"]


class UnseenLevelsError(CmcError):
    """New data have levels that are absent from the fitted data; `rows` masks the affected rows."""

    rows: NDArray[np.bool_]

    @classmethod
    def from_rows(
        cls, rows: NDArray[np.bool_], problem: str, fitted: Sequence[str]
    ) -> UnseenLevelsError:
        error = cls(
            f"{problem}, but the model was fitted to {format_items(fitted)}; correct them, "
            "exclude those rows, or predict with unseen='nan'"
        )
        error.rows = rows
        return error


@dataclass(frozen=True, slots=True, eq=False)
class Vector:
    """Numbers, days since 1970, or indices into `levels`; a matrix if `names` is not empty."""

    values: Floats
    kind: VectorKind = "number"
    levels: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    contrast: Contrast | None = None
    # Whether a column of numbers is durations in days; None if a saved model does not record it.
    is_duration: bool | None = False
    # Whether the user chose the order of `levels`; None if it must be inferred from the labels.
    is_order_declared: bool | None = None
    # Whether dates were timezone-aware; None if only some were, or if that is not recorded.
    has_timezone: bool | None = None
    # The timezone of timezone-aware dates; None if they have several. `values` are always in UTC.
    timezone: tzinfo | None = None

    @property
    def is_categorical(self) -> bool:
        return self.kind not in ("number", "date")

    @property
    def is_labelled(self) -> bool:
        return self.kind in ("text", "factor", "ordered")

    @property
    def width(self) -> int:
        return len(self.names) or 1

    def is_missing(self) -> NDArray[np.bool_]:
        is_nan = np.isnan(self.values)
        return np.logical_or.reduce(is_nan, axis=1) if self.names else is_nan

    def take_rows(self, rows: np.ndarray | slice) -> Vector:
        return replace(self, values=self.values[rows])

    def copy_type(self, values: Floats) -> Vector:
        """Return `values` with this vector's kind, levels and timezone."""
        return Vector(
            values, self.kind, self.levels, has_timezone=self.has_timezone, timezone=self.timezone
        )

    def count_levels(self) -> NDArray[np.intp]:
        """Count the occurrences of each level."""
        codes = self.values[~self.is_missing()].astype(np.intp)
        return np.bincount(codes, minlength=len(self.levels))

    def find_used_levels(self) -> tuple[str, ...]:
        return tuple(self.levels[i] for i in np.flatnonzero(self.count_levels()))

    def map_levels(self, by_level: Iterable[float]) -> Floats:
        """Map each row's level to its entry in `by_level`; missing rows give NaN."""
        table = np.array([*by_level, np.nan], dtype=float)
        return table[np.where(self.is_missing(), -1, self.values).astype(np.intp)]

    def recode_levels(self, levels: Sequence[str]) -> Vector:
        """Recode the labels against `levels`; labels not in `levels` become missing."""
        if tuple(levels) == self.levels:
            return self
        indices = {level: float(i) for i, level in enumerate(levels)}
        codes = self.map_levels(indices.get(level, np.nan) for level in self.levels)
        return replace(self, values=codes, levels=tuple(levels))

    def drop_unused_levels(self, rows: NDArray[np.intp] | slice) -> Vector:
        """Drop the levels that do not occur in `rows`."""
        return self.recode_levels(self.take_rows(rows).find_used_levels())

    def match_levels(self, levels: Sequence[str], label: str) -> Vector:
        """Recode new data against the fitted `levels`; raise UnseenLevelsError for any others."""
        coded = self.recode_levels(levels)
        if (rows := coded.is_missing() & ~self.is_missing()).any():
            unseen = self.take_rows(rows).find_used_levels()
            raise UnseenLevelsError.from_rows(
                rows, f"{label} has new levels {format_items(unseen)}", levels
            )
        return coded

    def to_factor(self) -> Vector:
        """Convert to a factor; numbers become levels, in increasing order."""
        if self.is_categorical:
            return self
        values, is_observed = self.to_numeric(), ~self.is_missing()
        distinct, inverse = np.unique(values[is_observed], return_inverse=True)
        if (np.abs(distinct[np.isfinite(distinct)]) >= 2**53).any():
            raise CmcError(
                "numbers beyond 9e15 lose precision as floats, so distinct levels could merge; "
                "convert the column with .astype('category')"
            )
        codes = np.full(len(values), np.nan)
        codes[is_observed] = inverse
        formatter = _format_date if self.kind == "date" else format_level
        return build_factor(codes, [formatter(value) for value in distinct.tolist()], "factor")

    def to_numeric(self) -> Floats:
        if self.is_labelled:
            self.validate_text("the column")
            raise CmcError(
                f"numbers are needed, not the labels {format_items(self.levels)}; "
                "as.numeric(f) gives a factor's level numbers, and as.numeric(as.character(f)) "
                "its labels parsed as numbers"
            )
        if self.width > 1:
            raise CmcError(f"one column is needed, not {self.width}")
        return self.values.reshape(-1)

    def to_columns(self) -> list[Floats]:
        return list(self.values.T) if self.names else [self.to_numeric()]

    def to_scalar(self, argument: str) -> float:
        if self.is_labelled or self.values.size != 1 or not np.isfinite(self.values).all():
            raise CmcError(f"{argument} must be one number")
        return float(self.values.item())

    def to_int(self, argument: str, minimum: int, maximum: int) -> int:
        number = self.to_scalar(argument)
        if not number.is_integer() or not minimum <= number <= maximum:
            raise CmcError(f"{argument} must be an integer from {minimum} to {maximum}")
        return int(number)

    def to_bool(self, argument: str) -> bool:
        if self.is_labelled or self.values.size != 1 or np.isnan(self.values).any():
            raise CmcError(f"{argument} must be TRUE or FALSE")
        return bool(self.values.item())

    def to_strings(self) -> list[str]:
        """Return the labels of the non-missing values."""
        factor = self.to_factor()
        return [factor.levels[int(code)] for code in factor.values[~factor.is_missing()]]

    def validate_text(self, label: str) -> None:
        if self.kind == "text":
            validate_text(label, self.levels, self.count_levels())


def make_constant(number: float) -> Vector:
    return Vector(np.array([number], dtype=float))


def make_string(text: str) -> Vector:
    return Vector(np.zeros(1), "text", (text,))


def make_logical(values: NDArray[np.bool_], missing: NDArray[np.bool_] | bool = False) -> Vector:
    return Vector(np.where(missing, np.nan, values), "logical", LOGICAL_LEVELS)


def make_matrix(columns: Floats, names: Iterable[object] | None = None) -> Vector:
    names = range(1, columns.shape[1] + 1) if names is None else names
    return Vector(columns, names=tuple(str(name) for name in names))


def build_factor(codes: Floats, names: Sequence[str], kind: VectorKind) -> Vector:
    """Build a factor, merging levels of equal name, and sorting them if `kind` is "text"."""
    levels = sort_levels(set(names)) if kind == "text" else tuple(dict.fromkeys(names))
    return Vector(codes, kind, tuple(names)).recode_levels(levels)


def unify_levels(vectors: Sequence[Vector]) -> list[Vector]:
    """Convert `vectors` to text with common levels, so that their codes are comparable."""
    factors = [vector.to_factor() for vector in vectors]
    levels = sort_levels({level for factor in factors for level in factor.levels})
    return [Vector(factor.recode_levels(levels).values, "text", levels) for factor in factors]


def broadcast_values(*arrays: Floats) -> Sequence[Floats]:
    """Broadcast arrays of length 1 to the common length of the others."""
    if len(lengths := {len(array) for array in arrays} - {1}) > 1:
        raise CmcError(
            f"lengths differ ({' and '.join(map(str, sorted(lengths)))}); "
            "to compare with several values, use %in%"
        )
    return np.broadcast_arrays(*arrays)


def _format_date(days: float) -> str:
    if not abs(days) < 1e9:
        return format_level(days)
    timestamp = str(np.datetime64(round(days * 86400), "s"))
    return timestamp.removesuffix("T00:00:00").replace("T", " ")


TRUE, FALSE = make_logical(np.array([True])), make_logical(np.array([False]))
NA = make_logical(np.array([False]), True)
