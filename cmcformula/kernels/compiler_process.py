"""The client of `compiler`: a subprocess that compiles one entry point per request.

A request is a line ``module:function`` on stdin. The process exits when that pipe closes, which
happens on any exit of the parent. A result is a line ``RESULT_PREFIX name hex_code`` on stdout. Any
other output, such as that of a start-up hook, is treated as diagnostics.
"""

import io
import os
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from cmcformula.kernels.decorators import Function

RESULT_PREFIX = b"cmcformula-object-code "
_DIAGNOSTIC_LINE_COUNT = 20


class CompilerProcess:
    def __init__(self) -> None:
        # In a frozen application, sys.executable is the application, not an interpreter.
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("no Python executable is available to run the compiler")
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "cmcformula.kernels.compiler"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_build_environment(),
            cwd=Path(__file__).parent,  # numba reads .numba_config.yaml in the working directory
            # Isolate the compiler from Ctrl-C, on POSIX and on Windows respectively.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._output = io.BufferedReader(self.process.stdout)  # type: ignore[type-var]

    def compile_entry(self, function: Function) -> tuple[str, bytes]:
        """Return the cache key that the compiler computed for `function`, and the object code."""
        with suppress(OSError):  # if the process has exited, its output gives the reason
            self.process.stdin.write(f"{function.__module__}:{function.__qualname__}\n".encode())
        diagnostics: deque[bytes] = deque(maxlen=_DIAGNOSTIC_LINE_COUNT)
        for line in self._output:
            if not line.startswith(RESULT_PREFIX):
                diagnostics.append(line)
            elif line.endswith(b"\n"):
                name, hex_code = line.removeprefix(RESULT_PREFIX).decode().split()
                return name, bytes.fromhex(hex_code)
        output = b"".join(diagnostics).decode(errors="replace")[-2000:]
        raise OSError(f"the compiler exited with status {self.process.wait()}\n{output}".strip())

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        """Kill the process and close its pipes. Only the reader thread may call this."""
        self.process.stdin.close()
        self.kill()
        self._output.close()


def _build_environment() -> dict[str, str]:
    """Return os.environ without the user's NUMBA_* settings, which the cache key omits."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    import_paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    return inherited | {
        # Import the same modules as the parent, with the same bytecode.
        "PYTHONPATH": os.pathsep.join(import_paths),
        "PYTHONOPTIMIZE": str(sys.flags.optimize),
        "PYTHONWARNINGS": "ignore",
        "PYTHONINSPECT": "",
        "NUMBA_OPT": "0",  # the compiler runs its own passes, once
        "NUMBA_DISABLE_INTEL_SVML": "1",  # only a process that imports numba has SVML's symbols
        "OPENBLAS_NUM_THREADS": "1",
    }
