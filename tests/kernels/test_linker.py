"""Linking must not depend on where the operating system maps the sections."""

import os
import subprocess
import sys

import pytest
from llvmlite import binding

from cmcformula.kernels.linker import list_undefined_symbols

# The only free pages above a reservation are 3 GB apart, so one-page sections are mapped that far
# from each other and from the larger sections.
FRAGMENTED_SCRIPT = """
from ctypes import CDLL, c_size_t, c_void_p
from mmap import MAP_ANONYMOUS, MAP_PRIVATE, PAGESIZE
import numpy as np, pandas as pd
from cmcformula import cmc, precompile
from cmcformula.kernels.machine_code import get_machine_code
from cmcformula.kernels.decorators import ENTRY_POINTS

libc = CDLL(None)
libc.mmap.restype = c_void_p

def reserve_memory(size):
    return libc.mmap(None, c_size_t(size), 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, c_size_t(0))

names = [get_machine_code(entry).name for entry in ENTRY_POINTS]  # loads LLVM's library first
stride, hole_count = 3 << 30, 200
start = reserve_memory(stride * hole_count)
while start < reserve_memory(PAGESIZE) < 1 << 63:
    pass
for index in range(1, hole_count):
    assert libc.munmap(c_void_p(start + index * stride), c_size_t(PAGESIZE)) == 0
precompile()
x = np.random.default_rng(0).normal(size=(300, 7))
data = pd.DataFrame(x[:, 1:]).add_prefix("x").assign(y=x[:, 0] + x[:, 1] > 0)
print(*cmc("y ~ .", data, "binomial").ml_set.terms[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's placement of mappings")
def test_kernels_run_in_a_fragmented_address_space():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FRAGMENTED_SCRIPT]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout.strip()) == (0, "x0"), process.stderr


@pytest.mark.parametrize(
    ("triple", "implicit_symbols"),
    [
        ("x86_64-unknown-linux-gnu", []),
        ("aarch64-unknown-linux-gnu", []),
        ("x86_64-pc-windows-msvc-elf", ["__chkstk"]),
        ("arm64-apple-darwin", []),
    ],
)
def test_undefined_symbols_include_calls_added_by_code_generation(triple, implicit_symbols):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = binding.parse_assembly("""
        declare double @llvm.exp.f64(double)
        declare void @imported(ptr)
        declare void @unused()
        define double @defined(double %x) {
            %buffer = alloca [10000 x double]
            call void @imported(ptr %buffer)
            %y = call double @llvm.exp.f64(double %x)
            ret double %y
        }""")
    try:
        target = binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this build of LLVM has no target for {triple}")
    object_code = target.create_target_machine(codemodel="large").emit_object(module)
    assert sorted(list_undefined_symbols(object_code)) == [*implicit_symbols, "exp", "imported"]
