"""Compiling, caching and loading, on small kernels that are copied so that they can be edited."""

import importlib
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

from cmcformula import CmcError, CmcWarning, precompile
from cmcformula.kernels import decorators, disk_cache, linker
from cmcformula.kernels import machine_code as loading
from cmcformula.kernels.fingerprint import compute_fingerprint
from cmcformula.kernels.machine_code import get_machine_code, load_or_compile
from cmcformula.kernels.routine import Routine

SOURCE = Path(__file__).with_name("small_kernels.py")
DEADLOCK_TIMEOUT = 300
# Sets interpreted_seconds to simulate a long interpreted search.
SCRIPT = """
import small_kernels
from cmcformula.kernels.machine_code import get_machine_code
code = get_machine_code(small_kernels.call_and_scale)
routine = small_kernels.build_scaling_routine()
code.interpreted_seconds = 4.5
routine()
compiler = code.compilation and code.compilation.compilers[0].process.pid
print(routine.state.total[0], routine.is_compiled, compiler)
"""


class Installation:
    """A copy of small_kernels.py in a temporary directory, with an empty cache."""

    def __init__(self, directory, patch):
        self.file, self.cache = (
            Path(shutil.copy(SOURCE, directory)),
            directory / "cache" / "cmcformula",
        )
        self._entries, self._patch = decorators.ENTRY_POINTS.copy(), patch
        patch.syspath_prepend(directory)
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setenv("NUMBA_CACHE_DIR", str(self.cache.parent))
        patch.delenv("NUMBA_DISABLE_JIT", raising=False)

    def load_module(self):
        """Import and return the module with the state of a new process."""
        self.unload_module()
        self._patch.setattr(loading, "_STATE", loading.ProcessState())
        return importlib.import_module("small_kernels")

    def unload_module(self):
        decorators.ENTRY_POINTS[:] = self._entries
        sys.modules.pop("small_kernels", None)

    def edit_source(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))

    def run_script(self, *flags):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if flags:
            # No library has bytecode for -OO, so cache it for the later runs and their compilers.
            environment["PYTHONPYCACHEPREFIX"] = str(self.file.with_name("bytecode"))
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, *flags, "-c", SCRIPT]
        process = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        )
        return process.stdout.split(), process.stderr


@pytest.fixture
def installation(tmp_path, monkeypatch):
    yield (installation := Installation(tmp_path, monkeypatch))
    installation.unload_module()


def run_and_get_result(routine):
    routine()
    return routine.state.total[0], routine.is_compiled


def build_hot_routine(kernels):
    """Return a routine whose interpreted_seconds is high enough to trigger compilation."""
    get_machine_code(kernels.call_and_scale).interpreted_seconds = 1.0
    return kernels.build_scaling_routine()


def test_truncated_cache_file_is_recompiled_in_background(installation):
    kernels = installation.load_module()
    code = get_machine_code(kernels.call_and_scale)
    disk_cache.write_entry(f"{code.name}.o", bytes(500))
    os.truncate(installation.cache / f"{code.name}.o", 200)
    assert run_and_get_result(routine := build_hot_routine(kernels)) == (6, False)
    code.compilation.wait_until_done()
    assert run_and_get_result(routine) == (6, True)

    reloaded = installation.load_module()
    assert run_and_get_result(build_hot_routine(reloaded)) == (6, True)
    assert get_machine_code(reloaded.call_and_scale).compilation is None
    with pytest.raises(ZeroDivisionError):
        reloaded.build_scaling_routine(lambda total: 1 / 0)()


def test_short_search_starts_no_compiler(installation):
    kernels = installation.load_module()
    assert run_and_get_result(kernels.build_scaling_routine()) == (6, False)
    assert get_machine_code(kernels.call_and_scale).compilation is None


@pytest.mark.parametrize(
    "change",
    [
        ("FACTOR = 2.0", "FACTOR = 2.5"),
        ("x + shift", "x - shift"),
        ("shift: float = 0.0", "shift: float = 1.0"),
        ("    total: Vector", "    spare: int\n    total: Vector"),
    ],
    ids=["constant", "callee", "default", "layout"],
)
def test_fingerprint_depends_on_loaded_source(installation, change):
    loaded = installation.load_module().call_and_scale
    key = compute_fingerprint(loaded)
    assert compute_fingerprint(installation.load_module().call_and_scale) == key
    installation.edit_source(*change)
    assert compute_fingerprint(loaded) == key
    assert compute_fingerprint(installation.load_module().call_and_scale) != key


def test_source_changed_on_disk_is_neither_run_nor_cached(installation):
    kernels = installation.load_module()
    installation.edit_source("FACTOR = 2.0", "FACTOR = 2.5")
    (routine := build_hot_routine(kernels))()
    get_machine_code(kernels.call_and_scale).compilation.wait_until_done()
    with pytest.warns(CmcWarning, match="changed on disk"):
        assert run_and_get_result(routine) == (6, False)
    assert not list(installation.cache.glob("*.o"))


def test_disabled_jit_compiles_nothing(installation, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    kernels = installation.load_module()
    precompile()
    assert run_and_get_result(build_hot_routine(kernels)) == (6, False)
    assert get_machine_code(kernels.call_and_scale).compilation is None


@pytest.mark.parametrize("python", ["no-such-python", None])
def test_compiler_spawn_failure_falls_back_to_interpreter(installation, monkeypatch, python):
    kernels = installation.load_module()
    monkeypatch.setattr(sys, "executable", python and str(installation.cache / python))
    with pytest.warns(CmcWarning, match="could not be compiled") as caught:
        assert (
            run_and_get_result(build_hot_routine(kernels))
            == run_and_get_result(build_hot_routine(kernels))
            == (6, False)
        )
    assert len(caught) == 1
    with pytest.raises(CmcError, match="could not be compiled"):
        load_or_compile([kernels.call_and_scale])


def test_exp_and_log_are_accurate_and_need_no_cache(installation, monkeypatch):
    # A cache directory under a regular file is unwritable, even for root.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(installation.file))
    monkeypatch.setattr(loading, "_MAX_COMPILER_COUNT", 1)
    monkeypatch.setattr(sys, "path", [*sys.path, installation.cache])
    kernels = installation.load_module()
    with pytest.warns(CmcWarning, match="could not be cached.*NUMBA_CACHE_DIR") as caught:
        load_or_compile([kernels.compute_exp_and_log, kernels.call_and_scale])
    assert len(caught) == 1
    x = np.concatenate([np.linspace(-700, 700, 20001), np.linspace(-1, 1, 20001)])
    routine = Routine(kernels.compute_exp_and_log, kernels.ExpLogState(x, 0 * x, 0 * x))
    routine()
    assert routine.is_compiled
    np.testing.assert_array_max_ulp(routine.state.exponentials, np.exp(x), 2)
    np.testing.assert_allclose(routine.state.logarithms, x, rtol=5e-16, atol=5e-16)


@pytest.mark.skipif(os.name != "posix", reason="checks that a process exists with signal 0")
def test_short_script_exits_immediately_and_compiles_on_repeat_run(installation):
    (value, compiled, compiler), stderr = installation.run_script("-OO")
    assert (value, compiled, stderr) == ("6.0", "False", "")
    assert not list(installation.cache.glob("*.o"))
    with pytest.raises(ProcessLookupError):
        os.kill(int(compiler), 0)
    assert "for later runs" in installation.run_script("-OO")[1]
    assert installation.run_script("-OO") == (["6.0", "True", "None"], "")


@pytest.mark.skipif(os.name != "posix", reason="the cache lock requires POSIX")
def test_process_skips_compilation_while_another_holds_lock(installation):
    code = get_machine_code(installation.load_module().call_and_scale)
    with code.lock:
        assert code.try_acquire_lock()
        assert installation.run_script() == (["6.0", "False", "None"], "")


def test_environment_settings_and_output_do_not_alter_the_object_code(installation, monkeypatch):
    directory = installation.file.parent
    load_or_compile([installation.load_module().compute_exp_and_log])
    (path,) = installation.cache.glob("*.o")
    expected = path.read_bytes()
    path.unlink()
    for name in ("DEBUG_JIT", "DUMP_ASSEMBLY", "BOUNDSCHECK", "DEBUGINFO"):
        monkeypatch.setenv(f"NUMBA_{name}", "1")
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    monkeypatch.setenv("PYTHONIOENCODING", "utf-16")
    monkeypatch.chdir(directory)
    (directory / ".numba_config.yaml").write_text("disable_jit: 1\n")
    (directory / "sitecustomize.py").write_text("import os; os.write(1, b'no newline')\n")
    load_or_compile([installation.load_module().compute_exp_and_log])
    assert path.read_bytes() == expected


def test_compile_error_warns_once_with_diagnostics(installation):
    installation.edit_source(
        "return FACTOR * x + shift", "return FACTOR * x + float(str(shift).encode())"
    )
    kernels = installation.load_module()
    (routine := build_hot_routine(kernels))()
    get_machine_code(kernels.call_and_scale).compilation.wait_until_done()
    with pytest.warns(CmcWarning, match="exited with status 1") as caught:
        assert (
            run_and_get_result(routine)
            == run_and_get_result(build_hot_routine(kernels))
            == (6, False)
        )
    assert len(caught) == 1


def emit_object_with_unresolved_symbol():
    module = binding.parse_assembly(f"""
        declare void @no_such_function()
        define void @{linker.ENTRY_SYMBOL}() {{
            call void @no_such_function()
            ret void
        }}""")
    return linker.get_native_target().create_target_machine(jit=True).emit_object(module)


@pytest.mark.parametrize(
    ("emit_object", "message"),
    [(emit_object_with_unresolved_symbol, "no_such_function"), (lambda: b"text", "not 64-bit")],
    ids=["unresolved", "format"],
)
def test_link_error_warns_once(installation, emit_object, message):
    kernels = installation.load_module()
    disk_cache.write_entry(f"{get_machine_code(kernels.call_and_scale).name}.o", emit_object())
    with pytest.warns(CmcWarning, match=message) as caught:
        assert (
            run_and_get_result(build_hot_routine(kernels))
            == run_and_get_result(build_hot_routine(kernels))
            == (6, False)
        )
    assert len(caught) == 1


def test_llvm_setup_error_warns_once(installation, monkeypatch):
    def raise_error():
        raise RuntimeError("failed to get host cpu features")

    monkeypatch.setattr(binding, "get_host_cpu_features", raise_error)
    kernels = installation.load_module()
    with pytest.warns(CmcWarning, match="host cpu features") as caught:
        assert (
            run_and_get_result(build_hot_routine(kernels))
            == run_and_get_result(build_hot_routine(kernels))
            == (6, False)
        )
    assert len(caught) == 1


@pytest.mark.skipif(os.name != "posix", reason="uses a FIFO, fork and POSIX signals")
def test_compiler_exits_when_parent_is_killed(installation):
    """The compiler blocks while importing the kernels, and holds a FIFO open until it exits."""
    os.mkfifo(fifo_path := installation.file.with_name("fifo"))
    installation.edit_source("FACTOR = 2.0", f"""FACTOR = 2.0
import signal, sys
if "numba" in sys.modules:
    fifo = open({str(fifo_path)!r}, "wb")
    signal.pause()
""")  # fmt: skip
    # The forked child outlives the parent, and must not keep the compiler's input open.
    script = SCRIPT + "import os, sys; sys.stdout.flush(); os.fork(); os.read(0, 1); os._exit(0)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as parent:
        compiler_pid = int(parent.stdout.readline().split()[-1])
        with fifo_path.open("rb") as fifo:
            parent.kill()  # like SIGTERM by default, this runs no exit handlers
            has_exited = bool(select.select([fifo], [], [], DEADLOCK_TIMEOUT)[0])
            if not has_exited:
                os.kill(compiler_pid, signal.SIGKILL)
    assert has_exited
