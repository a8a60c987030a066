"""Kernel state: named arrays and constants, passed to compiled code as a table of addresses.

A Struct's annotations define its field types, so each kernel has exactly one signature.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any, TypeAliasType, dataclass_transform, get_type_hints

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64


@dataclass(frozen=True)
class ArrayType:
    """The type of a C-contiguous array. ndim == 0 denotes one record from `allocate_record`."""

    dtype: Any
    ndim: int


type Vector = Annotated[NDArray[np.float64], ArrayType(np.float64, 1)]
type Matrix = Annotated[NDArray[np.float64], ArrayType(np.float64, 2)]
type Matrices = Annotated[NDArray[np.float64], ArrayType(np.float64, 3)]
type Indices = Annotated[NDArray[Any], ArrayType(np.int64, 1)]
type IndexMatrix = Annotated[NDArray[Any], ArrayType(np.int64, 2)]
# Unsigned, so that compiled loops omit the check for a negative index.
type RowIndices = Annotated[NDArray[Any], ArrayType(np.uint32, 1)]
type Flags = Annotated[NDArray[np.bool_], ArrayType(np.bool_, 1)]
type FlagMatrix = Annotated[NDArray[np.bool_], ArrayType(np.bool_, 2)]


def make_record_type(**fields: type) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


def allocate_record(dtype: np.dtype[Any]) -> Any:
    """Return a zero-initialised record whose fields kernels can assign by name."""
    return np.zeros(1, dtype)[0]


def allocate_aligned(*shape: int) -> NDArray[np.float64]:
    """Return an uninitialised array aligned to a cache line, for fast vector loads."""
    count = int(np.prod(shape))
    buffer = np.empty(count + _CACHE_LINE // 8)
    start = -buffer.ctypes.data % _CACHE_LINE // 8
    return buffer[start : start + count].reshape(shape)


@dataclass_transform(frozen_default=True)
class Struct:
    """A frozen dataclass of arrays, records, ints, floats, bools, Structs and Routines."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    @cached_property
    def table(self) -> NDArray[np.int64]:
        """By field: an array's address and shape, a scalar's bits, or a table's address."""
        slots: list[int] = []
        for name, (kind, _) in get_fields(type(self)).items():
            value = getattr(self, name)
            if isinstance(kind, ArrayType):
                slots += _get_address_and_shape(value, kind, name)
            elif kind is float:
                slots += struct.unpack("q", struct.pack("d", value))
            else:
                slots.append(int(value) if kind in (int, bool) else value.table.ctypes.data)
        return np.array(slots, dtype=np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in get_fields(type(self))}


def _get_address_and_shape(value: Any, kind: ArrayType, name: str) -> tuple[int, ...]:
    array = value if kind.ndim else value.base
    if not (value.dtype == kind.dtype and value.ndim == kind.ndim and array.flags.c_contiguous):
        raise TypeError(f"{name} must be a C-contiguous {kind}")
    return array.ctypes.data, *value.shape


def _compute_fields(kind: type) -> dict[str, tuple[Any, int]]:
    """Return each field's type (an ArrayType or a class) and its first slot in the table."""
    fields, slot = {}, 0
    for name, hint in get_type_hints(kind, include_extras=True).items():
        while isinstance(hint, TypeAliasType):
            hint = hint.__value__
        (field,) = getattr(hint, "__metadata__", [hint])
        fields[name] = field, slot
        slot += 1 + (field.ndim if isinstance(field, ArrayType) else 0)
    return fields


get_fields: Callable[[type], dict[str, tuple[Any, int]]] = cache(_compute_fields)
