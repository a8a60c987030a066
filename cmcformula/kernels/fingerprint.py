"""The cache key of a kernel: a hash of everything that determines its machine code.

It is computed from the loaded function objects, not from their source files, which an upgrade can
replace while a process is running.
"""

import hashlib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_type_hints

lazy from llvmlite import binding

from cmcformula.kernels.decorators import KERNEL_SPECS, Function
from cmcformula.kernels.structs import Struct, get_fields

# Only the compiler subprocess imports compiler.py, so its source is read at import time here.
_COMPILER_SOURCE = Path(__file__).with_name("compiler.py").read_bytes()


def get_state_type(function: Function) -> type[Struct]:
    """Return the Struct type of the entry point's parameter."""
    return next(iter(get_type_hints(function).values()))


def compute_fingerprint(function: Function) -> str:
    machine = binding.get_process_triple(), binding.get_host_cpu_features().flatten()
    parts = *machine, binding.get_host_cpu_name(), version("numba"), version("llvmlite")
    source = _describe_value((function, get_state_type(function)), set())
    return hashlib.sha256(_COMPILER_SOURCE + "\n".join([*parts, *source]).encode()).hexdigest()[:20]


def measure_source_size(function: Function) -> int:
    """Return the size of an entry's code with its callees, a proxy for its compile time."""
    return sum(map(len, _describe_value(function, set())))


def _describe_value(value: Any, seen: set[Any]) -> Iterator[str]:
    """Yield the compiler's inputs for `value`: bytecode, referenced globals and Struct layouts."""
    if isinstance(value, FunctionType):
        if value in KERNEL_SPECS and value not in seen:
            seen.add(value)
            spec = KERNEL_SPECS[value]
            code, scope = spec.source.__code__, spec.source.__globals__
            cells = (cell.cell_contents for cell in spec.source.__closure__ or ())
            referenced = (scope[name] for name in code.co_names if name in scope)
            options = spec.reorder_sums, spec.inline, *(spec.source.__defaults__ or ())
            yield from _describe_value((code, *options, *cells, *referenced), seen)
        yield value.__qualname__
    elif isinstance(value, CodeType):
        yield from _describe_value((value.co_code, value.co_names, *value.co_consts), seen)
    elif isinstance(value, type) and issubclass(value, Struct):
        yield from _describe_value(tuple(get_fields(value).items()), seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe_value(item, seen)
    else:
        yield value.__name__ if isinstance(value, ModuleType) else repr(value)
