"""Decorators that let one source run both interpreted and compiled.

They only add a function to KERNEL_SPECS; `compiler` registers it with numba, in a subprocess.
Kernels must not allocate or raise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

type Function = Callable[..., Any]


@dataclass(frozen=True)
class KernelSpec:
    """The source that numba compiles for a function, and its compile options."""

    source: Function
    reorder_sums: bool = False
    inline: bool = False


KERNEL_SPECS: dict[Function, KernelSpec] = {}
ENTRY_POINTS: list[Function] = []


def entry_point[F: Function](function: F) -> F:
    """Register `function`, which takes one Struct, as an entry point that a `Routine` can call."""
    ENTRY_POINTS.append(function)
    return kernel(function)


def kernel[F: Function](function: F) -> F:
    """Register `function` for compilation from its unmodified source."""
    KERNEL_SPECS[function] = KernelSpec(function)
    return function


def inline[F: Function](function: F) -> F:
    """Register `function` for inlining into its callers, so that their loops vectorise."""
    KERNEL_SPECS[function] = KernelSpec(function, inline=True)
    return function


def register_loop_form[F: Function](
    function: Function, reorder_sums: bool = True
) -> Callable[[F], F]:
    """Register the decorated loops as the compiled implementation of the numpy `function`."""

    def register(source: F) -> F:
        KERNEL_SPECS[function] = KernelSpec(source, reorder_sums)
        return source

    return register


def with_array_form[F: Function](array_form: Function) -> Callable[[F], F]:
    """Compile the decorated scalar code inline, and call `array_form` instead when interpreted."""

    def register(source: F) -> Any:
        function = wraps(source)(lambda *args: array_form(*args))
        KERNEL_SPECS[function] = KernelSpec(source, inline=True)
        return function

    return register


def vectorise_rows(formula: Function) -> Callable[..., None]:
    """Turn formula(*inputs, constants) -> four values into kernel(inputs, constants, outputs).

    There are four or five inputs. `formula` receives whole arrays when interpreted, and the scalars
    of one row when compiled.
    """
    inline(formula)

    def apply_to_arrays(inputs: Any, constants: Any, outputs: Any) -> None:
        for output, values in zip(outputs, formula(*inputs, constants), strict=True):
            output[:] = values

    def loop_four_inputs(inputs: Any, constants: Any, outputs: Any) -> None:
        (a, b, c, d), (s, t, u, v) = inputs, outputs
        for i in range(len(a)):
            s[i], t[i], u[i], v[i] = formula(a[i], b[i], c[i], d[i], constants)

    def loop_five_inputs(inputs: Any, constants: Any, outputs: Any) -> None:
        (a, b, c, d, e), (s, t, u, v) = inputs, outputs
        for i in range(len(a)):
            s[i], t[i], u[i], v[i] = formula(a[i], b[i], c[i], d[i], e[i], constants)

    loop_form = {5: loop_four_inputs, 6: loop_five_inputs}[formula.__code__.co_argcount]
    loop_form.__qualname__ = f"rowwise_{formula.__name__}"
    KERNEL_SPECS[apply_to_arrays] = KernelSpec(loop_form)
    return apply_to_arrays


def vectorise_entries(statement: Callable[[Any, Any], None]) -> Callable[[Any], None]:
    """Turn statement(i, arrays), which reads and writes entry i, into kernel(arrays).

    In the numpy form, i is a slice. The first array determines the length, and the other
    elements of `arrays` may be longer arrays or scalars.
    """
    inline(statement)

    def apply_to_arrays(arrays: Any) -> None:
        statement(slice(len(arrays[0])), arrays)

    def apply_in_loop(arrays: Any) -> None:
        for i in range(len(arrays[0])):
            statement(i, arrays)

    apply_in_loop.__qualname__ = f"elementwise_{statement.__name__}"
    register_loop_form(apply_to_arrays, reorder_sums=False)(apply_in_loop)
    return apply_to_arrays
