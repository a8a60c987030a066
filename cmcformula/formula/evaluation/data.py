"""Converts pandas, polars, Arrow and numpy input to DataFrames and vectors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from cmcformula.errors import CmcError
from cmcformula.formula.coding.level_order import has_meaningful_order
from cmcformula.formula.coding.levels import format_level
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import (
    LOGICAL_LEVELS,
    Vector,
    build_factor,
    make_matrix,
    unify_levels,
)

_MAX_BULK_READ_CELLS = 200_000
_DAY = np.timedelta64(1, "D")
# The name of the categories of a converted polars Enum, which declares their order. Marking the
# categorical as ordered would also give it polynomial contrasts.
_ENUM_CATEGORIES = "Enum"


def is_frame_list(data: Any) -> bool:
    """Return whether `data` is a list or tuple of tables, as opposed to a list of records."""
    return isinstance(data, list | tuple) and any(map(is_table, data))


def is_table(item: Any) -> bool:
    if isinstance(item, Mapping):
        return bool(item) and all(map(types.is_list_like, item.values()))
    if isinstance(item, list):
        return bool(item) and isinstance(item[0], Mapping)
    is_structured = isinstance(item, np.ndarray) and item.dtype.names is not None
    return is_structured or hasattr(item, "columns")


def to_dataframe(data: Any) -> pd.DataFrame:
    """Convert `data` to a DataFrame isolated from pandas-level edits; it may share arrays."""
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)
    if _get_library(data) == "polars" and hasattr(data, "iter_columns"):
        data = {column.name: column for column in data.iter_columns()}
    elif _get_library(data) == "pyarrow" and hasattr(data, "schema"):
        return _convert_arrow_table(data)
    elif hasattr(data, "to_pandas"):
        return to_dataframe(data.to_pandas())
    if is_frame_list(data):
        raise CmcError(
            "this call takes one frame, not a list of frames; call it on each frame, as in "
            "[fit.predict(frame) for frame in frames], or stack the frames with pandas.concat"
        )
    is_records = isinstance(data, list) and all(isinstance(row, Mapping) for row in data)
    is_structured = isinstance(data, np.ndarray) and data.dtype.names
    if not (isinstance(data, Mapping) or is_records or is_structured):
        raise CmcError(
            "data must be a pandas or polars DataFrame or a dict of columns, "
            f"not {type(data).__name__}"
        )
    if isinstance(data, Mapping):
        is_one_row = all(types.is_scalar(value) for value in data.values())
        columns = {name: convert_column(values) for name, values in data.items()}
        data = [columns] if is_one_row and data else columns
    try:
        return pd.DataFrame(data, copy=True)
    except (TypeError, ValueError) as error:
        raise CmcError(f"data must have flat columns of equal length: {error}") from None


def _get_library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def convert_column(values: Any) -> Any:
    """Convert a polars or Arrow column to a pandas-compatible array; return others unchanged."""
    if _get_library(values) == "polars" and hasattr(values, "to_list"):
        return _convert_polars_column(values)
    if _get_library(values) == "pyarrow" and hasattr(values, "null_count"):
        return pd.arrays.ArrowExtensionArray(values)
    return values


def _convert_polars_column(column: Any) -> Any:
    # polars' to_pandas requires pyarrow, and marks every Enum as ordered.
    dtype, type_name = column.dtype, type(column.dtype).__name__
    if type_name == "Enum":
        categories = pd.Index(dtype.categories.to_list(), name=_ENUM_CATEGORIES)
        return pd.Categorical(column.to_list(), categories)
    if type_name in ("Int128", "UInt128"):
        return np.array(column.to_list(), dtype=object)
    if type_name == "Datetime" and dtype.time_zone:
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    if dtype.is_numeric() or type_name in ("Date", "Datetime", "Duration"):
        return column.to_numpy()
    return pd.Series(column.to_list()).array


def _convert_arrow_table(table: Any) -> pd.DataFrame:
    """Convert `table`; types that can fail stay in Arrow, so an unused column raises no error."""
    # Dictionaries not created by pandas stay too: `read_column` needs the origin of their order.
    is_from_pandas = table.schema.pandas_metadata is not None

    def choose_dtype(arrow_type: Any) -> pd.ArrowDtype | None:
        is_deferred = str(arrow_type).startswith(("time32", "time64")) or arrow_type.num_fields
        is_dictionary = hasattr(arrow_type, "ordered") and not is_from_pandas
        return pd.ArrowDtype(arrow_type) if is_deferred or is_dictionary else None

    return table.to_pandas(date_as_object=False, types_mapper=choose_dtype)


def decode_dictionary(column: pd.Series) -> pd.Series:
    """Convert an Arrow dictionary column to a categorical; return others unchanged."""
    if isinstance(column.dtype, pd.ArrowDtype) and hasattr(column.dtype.pyarrow_dtype, "ordered"):
        return column.array.__arrow_array__().to_pandas()
    return column


def read_float_columns(table: pd.DataFrame) -> dict[str, Vector]:
    """Read a small table's float columns in bulk, because per-column access in pandas is slow."""
    if table.size > _MAX_BULK_READ_CELLS or table.shape[1] < 8:
        return {}
    floats = table.iloc[:, [dtype == np.float64 for dtype in table.dtypes.tolist()]]
    columns = np.ascontiguousarray(floats.to_numpy().T)
    return dict(zip(map(str, floats.columns.tolist()), map(Vector, columns), strict=True))


def read_column(column: pd.Series, label: str) -> Vector:
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        return Vector(np.asarray(column.values, dtype=float))
    if (decoded := decode_dictionary(column)) is not column:
        vector = read_column(decoded, label)
        # Arrow's dictionary_encode lists values in order of first appearance.
        appearances = pd.unique(vector.values[~vector.is_missing()])
        is_default_order = vector.kind == "factor" and (np.diff(appearances) > 0).all()
        return replace(vector, is_order_declared=False) if is_default_order else vector
    if isinstance(dtype, pd.CategoricalDtype):
        names = [format_level(level) for level in dtype.categories]
        vector = build_factor(_to_float_codes(column.array.codes), names, "ordered")
        if dtype.ordered:
            return vector
        is_enum = dtype.categories.name == _ENUM_CATEGORIES
        is_order_declared = has_meaningful_order(vector) if is_enum else None
        return replace(vector, kind="factor", is_order_declared=is_order_declared)
    if dtype.kind in "fiub":
        values = column.to_numpy(dtype=float, na_value=np.nan)
        return Vector(values, "logical", LOGICAL_LEVELS) if dtype.kind == "b" else Vector(values)
    if isinstance(dtype, pd.PeriodDtype):
        return _to_days(column.dt.start_time)
    if dtype.kind == "M":
        return _to_days(column)
    if dtype.kind == "m":
        return Vector(pd.TimedeltaIndex(column).to_numpy() / _DAY, is_duration=True)
    return _read_objects(column, label)


def _read_objects(column: pd.Series, label: str) -> Vector:
    try:
        codes, uniques = pd.factorize(column)
    except TypeError, NotImplementedError:
        raise CmcError(
            f"{label} contains lists or other containers; each cell must be a scalar"
        ) from None
    distinct = uniques.tolist()
    coded = Vector(_to_float_codes(codes))

    def has_only(*classes: type) -> bool:
        return all(isinstance(value, classes) for value in distinct)

    if distinct and has_only(bool, np.bool_):
        return Vector(coded.map_levels(distinct), "logical", LOGICAL_LEVELS)
    # numpy's timedelta64 is a Real, so durations are tested first.
    if distinct and has_only(timedelta, np.timedelta64):
        days = pd.to_timedelta(distinct).to_numpy() / _DAY
        return Vector(coded.map_levels(days), is_duration=True)
    if has_only(Real, Decimal, np.bool_):
        try:
            return Vector(coded.map_levels(distinct))
        except OverflowError:
            raise CmcError(f"{label} is too large to compute with; change its units") from None
    if has_only(date, np.datetime64):
        return _map_dates(coded, pd.Series(distinct), distinct)
    if any(isinstance(value, complex) for value in distinct):
        raise CmcError(f"{label} contains complex numbers; use its real part or its modulus")
    return build_factor(coded.values, [format_level(value) for value in distinct], "text")


def _to_float_codes(codes: np.ndarray) -> np.ndarray:
    return np.where(codes < 0, np.nan, codes.astype(float))


def _to_days(timestamps: pd.Series) -> Vector:
    instants = pd.DatetimeIndex(pd.to_datetime(timestamps, utc=True)).tz_localize(None).to_numpy()
    dtype = getattr(timestamps.dtype, "pyarrow_dtype", timestamps.dtype)
    days = (instants - np.datetime64(0, "s")) / _DAY
    if (zone := getattr(dtype, "tz", None)) is None:
        return Vector(days, "date", has_timezone=False)
    return Vector(days, "date", has_timezone=True, timezone=pd.DatetimeTZDtype(tz=zone).tz)


def _map_dates(coded: Vector, timestamps: pd.Series, originals: Iterable[Any]) -> Vector:
    """Map `coded` to `timestamps`; `originals` are their values before conversion to UTC."""
    zones = [pd.Timestamp(value).tz for value in originals]
    is_aware = {zone is not None for zone in zones}
    return Vector(
        coded.map_levels(_to_days(timestamps).values),
        "date",
        has_timezone=is_aware.pop() if len(is_aware) == 1 else None,
        # pytz has one tzinfo object for each UTC offset of a timezone, all with the same name.
        timezone=zones[0] if len(set(map(str, zones))) == 1 else None,
    )


def to_dates(vector: Vector) -> Vector:
    """Convert `vector` to dates. Text must be ISO 8601, the only unambiguous format."""
    if not vector.is_labelled:
        return Vector(vector.to_numeric(), "date")
    labels = pd.Series(vector.levels)
    timestamps = pd.to_datetime(labels, format="ISO8601", errors="coerce", utc=True)
    if unparsed := labels[timestamps.isna()].tolist():
        raise CmcError(
            f"{format_items(unparsed, 3)} is not a date such as '2024-01-31'; "
            "convert other forms with pandas.to_datetime"
        )
    return _map_dates(vector, timestamps, vector.levels)


def align_to_index(values: Any, index: pd.Index, label: str) -> Any:
    """Reindex a pandas object to `index`; other `values` are matched by position."""
    if not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(index):
        return values
    if not values.index.is_unique or not index.isin(values.index).all():
        raise CmcError(
            f"the index of {label} does not match the data's; "
            f"pass {label}.to_numpy() to match rows by position"
        )
    return values.reindex(index)


def has_same_values(first: Vector, second: Vector) -> bool:
    """Return whether two columns are equal, within the rounding of a text file round trip."""
    if first.is_labelled or second.is_labelled:
        first, second = unify_levels([first, second])
    return np.allclose(first.values, second.values, rtol=1e-12, atol=0, equal_nan=True)


def read_array(values: Any, label: str) -> Vector:
    """Copy a user-supplied array, list or scalar into a Vector."""
    values = convert_column(values)
    try:
        if np.ndim(values) == 2:
            return make_matrix(np.array(values, dtype=float), getattr(values, "columns", None))
        column = pd.Series(values, copy=True)
    except (TypeError, ValueError, OverflowError) as error:
        raise CmcError(f"{label} must be a flat array: {error}") from None
    return read_column(column, label)
