"""Compiles entry points to object code, in a subprocess: the only process that imports numba.

By default numba reoptimises each function in every caller. Here it only emits LLVM IR, and each
entry point is optimised once. `compiler_process` starts this module and documents the protocol.
"""

import gc
import os
import sys
import threading
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    overload,
    register_model,
)

from cmcformula.kernels.compiler_process import RESULT_PREFIX
from cmcformula.kernels.decorators import KERNEL_SPECS, Function, KernelSpec
from cmcformula.kernels.fingerprint import get_state_type
from cmcformula.kernels.linker import ENTRY_SYMBOL, get_native_target
from cmcformula.kernels.machine_code import get_machine_code
from cmcformula.kernels.routine import run_routine
from cmcformula.kernels.structs import ArrayType, get_fields

_SLOT, _ADDRESS = ir.IntType(64), cgutils.voidptr_t
_ROUTINE = ir.FunctionType(ir.IntType(32), [_ADDRESS] * 3)
_CONSTANTS = {int: types.int64, float: types.float64, bool: types.boolean}
# Kernels allocate nothing, so reference counts are turned off.
_OPTIONS: Any = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


class TableType(types.Type):
    """The numba type of a pointer to the `table` of a Struct or a Routine."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        super().__init__(f"{kind.__module__}.{kind.__qualname__}")


@register_model(TableType)
class _TableModel(models.PrimitiveModel):
    def __init__(self, manager: Any, table: TableType) -> None:
        super().__init__(manager, table, _SLOT.as_pointer())


def _to_numba_type(kind: Any) -> Any:
    if not isinstance(kind, ArrayType):
        return _CONSTANTS.get(kind) or TableType(kind)
    item = numba.from_dtype(np.dtype(kind.dtype))
    return types.Array(item, kind.ndim, "C") if kind.ndim else item


@infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = TableType

    def generic_resolve(self, table: TableType, name: str) -> Any:  # type: ignore[override]
        field = get_fields(table.kind).get(name)
        return field and _to_numba_type(field[0])


def _load_slot(builder: Any, table: Any, index: int) -> Any:
    value = builder.load(builder.gep(table, [_SLOT(index)]))
    # Tables are immutable, so LLVM may hoist these loads out of loops.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_getattr_generic(TableType)
def _read_field(context: Any, builder: Any, table: TableType, address: Any, name: str) -> Any:
    kind, slot = get_fields(table.kind)[name]
    field, first_slot = _to_numba_type(kind), _load_slot(builder, address, slot)
    if kind is float:
        return builder.bitcast(first_slot, ir.DoubleType())
    if kind in _CONSTANTS:
        return context.cast(builder, first_slot, types.int64, field)
    if not isinstance(field, types.Array):
        return builder.inttoptr(first_slot, context.get_value_type(field))
    shape = [_load_slot(builder, address, slot + 1 + axis) for axis in range(field.ndim)]
    strides = [_SLOT(np.dtype(kind.dtype).itemsize)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(field)(context, builder)
    data = builder.inttoptr(first_slot, array.data.type)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


@intrinsic
def _call_routine(typing: Any, routine: TableType) -> Any:
    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = builder.inttoptr(_load_slot(builder, arguments[0], 0), _ROUTINE.as_pointer())
        state = builder.inttoptr(_load_slot(builder, arguments[0], 1), _ADDRESS)
        out_pointers = builder.bitcast(cgutils.alloca_once(builder, _SLOT, 2), _ADDRESS)
        status = builder.call(code, [out_pointers, out_pointers, state])
        # numba's status for a function that returns None is negative.
        with cgutils.if_unlikely(builder, builder.icmp_signed(">", status, status.type(0))):
            builder.ret(status)
        return context.get_dummy_value()

    return types.none(routine), emit_call


def _register_overload(function: Function, spec: KernelSpec) -> None:
    # These fastmath flags preserve the semantics of infinity and NaN.
    fastmath_flags = {"contract", "reassoc"} if spec.reorder_sums else {"contract"}
    options = _OPTIONS | {"fastmath": fastmath_flags, "forceinline": spec.inline}
    overload(function, jit_options=options, strict=False)(lambda *types: spec.source)


def _disable_native_codegen() -> None:
    """Disable numba's per-function machine code generation; this process executes no kernel."""
    cpu_target.target_context.refresh()
    JITCodeLibrary._finalize_specific = lambda library: None  # type: ignore[method-assign]
    JITCPUCodegen.set_env = lambda codegen, name, environment: None  # type: ignore[method-assign]


def compile_object_code(function: Function) -> bytes:
    signature = (TableType(get_state_type(function)),)
    dispatcher: Any = numba.njit(signature, **_OPTIONS)(function)
    module = binding.parse_assembly(dispatcher.inspect_llvm(signature))
    module.get_function(dispatcher.overloads[signature].fndesc.mangled_name).name = ENTRY_SYMBOL
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY_SYMBOL:
            value.linkage = "internal"
    target = get_native_target()
    # These relocation and code models are numba's own for MCJIT; `linker` depends on them.
    machine = target.create_target_machine(
        cpu=binding.get_host_cpu_name(),
        features=binding.get_host_cpu_features().flatten(),
        opt=2,
        reloc={"x86-64": "static", "ppc64le": "pic"}.get(target.name, "default"),
        codemodel="jitdefault",
        jit=True,
    )
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    # Most loops have low trip counts, so unrolling would only increase compile time.
    tuning.loop_interleaving = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _read_requests(descriptor: int, requests: SimpleQueue[str]) -> None:
    """Queue each request line, and exit the process at EOF, even during a compilation."""
    try:
        with open(descriptor, encoding="utf-8") as lines:
            for line in lines:
                requests.put(line.strip())
    finally:
        os._exit(0)


def main() -> None:
    gc.disable()  # the process is short-lived, and nearly all of its objects stay reachable
    # On Windows, a blocked read of descriptor 0 would block any DLL that inspects it as it loads.
    descriptor = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(descriptor, requests), daemon=True).start()
    _disable_native_codegen()
    _register_overload(run_routine, KernelSpec(lambda routine: _call_routine(routine)))  # type: ignore[call-arg]
    registered: set[Function] = set()
    with open(sys.stdout.fileno(), "wb", closefd=False) as results:
        while True:
            entry = resolve_name(requests.get())
            # Importing the entry point's module can add to KERNEL_SPECS.
            for function, spec in KERNEL_SPECS.items():
                if function not in registered:
                    _register_overload(function, spec)
                    registered.add(function)
            result = f"{get_machine_code(entry).name} {compile_object_code(entry).hex()}\n"
            results.write(b"\n" + RESULT_PREFIX + result.encode())
            results.flush()


if __name__ == "__main__":
    main()
