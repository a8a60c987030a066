"""Loads or compiles each kernel's machine code without blocking the search.

A kernel is interpreted until its run time is about the cost of loading its code. On a cache miss, a
subprocess compiles it in the background. The subprocess is killed at exit, unless earlier runs have
spent longer interpreting than compilation takes. Among processes that share a cache, such as a
pool's, only the first to acquire the lock compiles. A kernel that fails to compile or link stays
interpreted, with one warning.
"""

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, cached_property
from threading import RLock, Thread

from cmcformula.errors import CmcError, emit_warning
from cmcformula.kernels import disk_cache
from cmcformula.kernels.compiler_process import CompilerProcess
from cmcformula.kernels.decorators import ENTRY_POINTS, Function
from cmcformula.kernels.fingerprint import compute_fingerprint, measure_source_size
from cmcformula.kernels.linker import link_object

# Interpreted seconds that trigger loading, compiling and (summed over runs) waiting at exit.
_LOAD_THRESHOLD, _COMPILE_THRESHOLD, _WAIT_THRESHOLD = 0.03, 0.25, 4.0
_POLL_INTERVAL = 0.25
# With more compilers than this, the largest entry alone determines the elapsed time.
_MAX_COMPILER_COUNT = 4
_LOCK = RLock()
_NOT_COMPILED = "The search could not be compiled, so it will be slow"
_NOT_CACHED = "The compiled search could not be cached, so each process will compile it again"


class ProcessState:
    """State shared by all entry points. Collector threads queue warnings for the calling thread."""

    def __init__(self) -> None:
        self.has_linked = False
        self.pending_warnings: deque[tuple[str, str]] = deque()
        self._issued_summaries: set[str] = set()

    def issue_warnings(self) -> None:
        """Issue the pending (summary, reason) pairs, each summary at most once."""
        while self.pending_warnings:
            with _LOCK, suppress(IndexError):  # another thread may have taken the last one
                summary, reason = self.pending_warnings.popleft()
                if summary not in self._issued_summaries:
                    self._issued_summaries.add(summary)
                    emit_warning(f"{summary}: {reason}")


_STATE = ProcessState()


class MachineCode:
    """The machine code of one entry point in this process; `address` is 0 until it is loaded."""

    def __init__(self, function: Function) -> None:
        self.function, self.address, self.interpreted_seconds = function, 0, 0.0
        self.has_checked_cache, self.next_poll, self.lock = False, -float("inf"), ExitStack()
        self.compilation: Compilation | None = None
        self.failure = ""

    @cached_property
    def name(self) -> str:
        return f"{self.function.__name__}-{compute_fingerprint(self.function)}"

    @property
    def is_pending(self) -> bool:
        return not (self.address or self.failure)

    def load_from_cache(self) -> None:
        with _record_failure([self]):
            if self.is_pending and (content := disk_cache.read_entry(f"{self.name}.o")):
                self.load_object(content)
        self.has_checked_cache = True

    def try_acquire_lock(self) -> bool:
        if not self.is_pending or self.compilation or time.monotonic() < self.next_poll:
            return False
        self.next_poll = time.monotonic() + _POLL_INTERVAL
        return disk_cache.acquire_lock(self.name, self.lock)

    def load_object(self, content: bytes) -> None:
        with _LOCK:
            if not self.address:
                self._engine, self.address = link_object(content)
                _STATE.has_linked = True
                self.lock.close()


@cache
def get_machine_code(function: Function) -> MachineCode:
    return MachineCode(function)


@contextmanager
def _record_failure(codes: Sequence[MachineCode]) -> Iterator[None]:
    """Suppress any exception, mark the pending `codes` as failed, and queue a warning."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        _STATE.pending_warnings.append((_NOT_COMPILED, reason))
        with _LOCK:
            for code in codes:
                if code.is_pending:
                    code.failure = reason
                    code.lock.close()


class Compilation:
    """Compiler processes that take entries from one queue, largest first, with a thread each."""

    def __init__(self, codes: Sequence[MachineCode]) -> None:
        self._codes, self._owner_pid = codes, os.getpid()
        self._queue = iter(sorted(codes, key=lambda code: -measure_source_size(code.function)))
        self.compilers: list[CompilerProcess] = []
        self._collectors: list[Thread] = []
        for code in codes:
            code.compilation = self
        atexit.register(self._handle_exit)
        with _record_failure(codes):
            for _ in range(min(len(codes), os.process_cpu_count() or 1, _MAX_COMPILER_COUNT)):
                self.compilers.append(compiler := CompilerProcess())
                collector = Thread(target=self._collect_results, args=[compiler], daemon=True)
                collector.start()
                self._collectors.append(collector)

    def _collect_results(self, compiler: CompilerProcess) -> None:
        with _record_failure(self._codes), closing(compiler):
            for code in (code for code in self._queue if code.is_pending):
                name, content = compiler.compile_entry(code.function)
                if name != code.name:
                    raise RuntimeError("cmcformula has changed on disk; restart Python")
                if not disk_cache.write_entry(f"{name}.o", content):
                    directories = " or ".join(map(str, disk_cache.list_directories()))
                    reason = (
                        f"cannot write to {directories}, or another user can. "
                        "Set NUMBA_CACHE_DIR to a directory that only you can write to."
                    )
                    _STATE.pending_warnings.append((_NOT_CACHED, reason))
                code.load_object(content)

    def wait_until_done(self) -> None:
        for collector in self._collectors:
            collector.join()

    def _handle_exit(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        if pending := [code for code in self._codes if code.is_pending]:
            key = f"{pending[0].name}.lost"
            seconds = max(get_machine_code(entry).interpreted_seconds for entry in ENTRY_POINTS)
            earlier_seconds = float(disk_cache.read_entry(key) or 0)
            is_recorded = disk_cache.write_entry(key, repr(earlier_seconds + seconds).encode())
            if is_recorded and earlier_seconds >= _WAIT_THRESHOLD:
                print("cmcformula: compiling the search for later runs, once", file=sys.stderr)
                with suppress(KeyboardInterrupt):
                    self.wait_until_done()
        for compiler in self.compilers:
            compiler.kill()


def _reset_after_fork() -> None:
    """Reset the compilation state in a forked child, which inherits no collector threads."""
    global _LOCK
    _LOCK = RLock()
    for code in map(get_machine_code, ENTRY_POINTS):
        # An inherited copy of the pipe would keep a compiler running after its parent exits.
        for compiler in code.compilation.compilers if code.compilation else ():
            compiler.process.stdin.close()
        code.compilation = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _is_jit_disabled() -> bool:
    return os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")


def ensure_loaded(codes: Sequence[MachineCode]) -> bool:
    """Return whether all `codes` are loaded, after loading or compiling any that are due."""
    seconds = codes[0].interpreted_seconds
    # Once the linker is initialised, a cache lookup has negligible cost.
    is_due = seconds >= _LOAD_THRESHOLD or _STATE.has_linked
    if is_due and not all(code.address for code in codes) and not _is_jit_disabled():
        with _LOCK:
            for code in codes:
                if not code.has_checked_cache:
                    code.load_from_cache()
            if seconds >= _COMPILE_THRESHOLD:
                _compile_missing(codes)
    is_loaded = all(code.address for code in codes)
    _STATE.issue_warnings()
    return is_loaded


def _compile_missing(codes: Sequence[MachineCode]) -> None:
    """Start compiling the codes that are not on disk and that no other process is compiling."""
    locked = [code for code in codes if code.try_acquire_lock()]
    for code in locked:
        code.load_from_cache()
    if missing := [code for code in locked if code.is_pending]:
        Compilation(missing)


def precompile() -> None:
    """Compile every kernel, and return when all are loaded.

    Only this function blocks on the compiler: a search starts in the interpreter, and switches when
    the machine code is ready. Call it when building a container image, or before timing. The code
    is cached on disk, so later calls and later processes only load it. If a kernel cannot be
    compiled or linked, this raises CmcError, whereas a search only warns.
    """
    if not _is_jit_disabled():
        load_or_compile(ENTRY_POINTS)


def load_or_compile(functions: Sequence[Function]) -> None:
    codes = list(map(get_machine_code, functions))
    with _LOCK:
        for code in codes:
            if code.failure:  # an explicit precompile() call retries a failed compilation
                code.failure, code.compilation, code.next_poll = "", None, -float("inf")
            code.load_from_cache()
    while pending := [code for code in codes if code.is_pending]:
        with _LOCK:
            _compile_missing(pending)
        for code in pending:
            if code.compilation:
                code.compilation.wait_until_done()
                if code.is_pending:  # Ctrl-C interrupted the start of that compilation
                    code.compilation = None
        if any(code.is_pending for code in pending):  # another process holds its lock
            time.sleep(_POLL_INTERVAL)
    for code in codes:
        if not code.address:
            raise CmcError(f"the search could not be compiled: {code.failure}")
    _STATE.issue_warnings()
