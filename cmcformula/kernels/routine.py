"""A kernel bound to its state, callable from Python and from other kernels with its type erased.

The tree kernel is therefore compiled once, and calls any likelihood through a function pointer.
"""

import ctypes
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.kernels.decorators import ENTRY_POINTS
from cmcformula.kernels.machine_code import MachineCode, ensure_loaded, get_machine_code
from cmcformula.kernels.structs import Struct, get_fields

# numba's calling convention: out-pointers for the result and the exception, then the state's table.
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class Routine:
    """Calls ``function(state)``, as machine code if `function` is a loaded `entry_point`.

    Any other function runs in Python, and compiled kernels call it through a ctypes callback.
    """

    def __init__(self, function: Callable[[Any], None], state: Any) -> None:
        self._function, self.state = function, state
        self._code = get_machine_code(function) if function in ENTRY_POINTS else None
        # Excluding self avoids a reference cycle, so `state` is freed without the cycle collector.
        self._callees = _find_routines(state) if self._code else []
        self._codes: list[MachineCode] = [r._code for r in (self, *self._callees) if r._code]
        self._native: Callable[[], int] | None = None
        self._error: BaseException | None = None

    @property
    def is_compiled(self) -> bool:
        """Whether the next call will run as machine code, with every kernel that it calls."""
        if self._native is None and self._code and ensure_loaded(self._codes):
            address, table = self.table.tolist()
            function, out_pointers = _SIGNATURE(address), (ctypes.c_int64 * 2)()
            self._native = lambda: function(out_pointers, out_pointers, table)
        return self._native is not None

    def __call__(self) -> None:
        if self.is_compiled:
            assert self._native is not None
            if self._native() > 0:
                errors = (routine._error for routine in self._callees if routine._error)
                raise next(errors, None) or RuntimeError(f"{self._function} failed")
            return
        start_time = time.perf_counter()
        with np.errstate(all="ignore"):
            self._function(self.state)
        if self._code:
            self._code.interpreted_seconds += time.perf_counter() - start_time

    @cached_property
    def table(self) -> NDArray[np.int64]:
        """The addresses of the code and the state, for compiled callers."""
        if self._code:
            return np.array([self._code.address, self.state.table.ctypes.data], dtype=np.int64)
        self._callback = _SIGNATURE(self._handle_callback)
        return np.array([ctypes.cast(self._callback, ctypes.c_void_p).value, 0], dtype=np.int64)

    def _handle_callback(self, *pointers: int) -> int:
        try:
            self()
        except BaseException as error:  # no exception can unwind through machine code
            self._error = error
            return 1
        return 0


def run_routine(routine: Routine) -> None:
    """Call `routine`; compiled kernels do so through the function pointer in its `table`."""
    routine()


def _find_routines(state: Struct) -> list[Routine]:
    routines: list[Routine] = []
    for name, (kind, _) in get_fields(type(state)).items():
        if kind is Routine:
            routine = getattr(state, name)
            routines += [routine, *routine._callees]
        elif isinstance(kind, type) and issubclass(kind, Struct):
            routines += _find_routines(getattr(state, name))
    return routines
