"""The disk cache of object code, and of the time spent interpreting uncompiled kernels.

The code is executed, so a directory or file is used only if no other user can have written it.
"""

import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
lazy import fcntl

lazy from platformdirs import user_cache_path

_CHECKSUM_BYTES = 32
# Creates files that `_is_trusted` accepts under any umask.
_open_with_private_write = partial(os.open, mode=0o644)


def list_directories() -> list[Path]:
    """Return the cache directories in order of preference. They need not exist."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured, "cmcformula")]
    directories = [Path(__file__).with_name("__pycache__") / "cmcformula"]
    with suppress(OSError, RuntimeError):  # the user may have no home directory
        directories.append(user_cache_path("cmcformula"))
    return directories


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user or root can write. On Windows, stat does not report access."""
    if os.name != "posix":
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not is_shared


def _find_trusted_directories(create: bool) -> Iterator[Path]:
    for directory in list_directories():
        with suppress(OSError):
            if create:
                directory.mkdir(0o755, parents=True, exist_ok=True)
            if _is_trusted(directory.stat()):
                yield directory


def _compute_checksum(name: str, content: bytes) -> bytes:
    """Hash `name` with `content`, so that a renamed file is rejected."""
    return hashlib.sha256(name.encode() + b"\0" + content).digest()


def read_entry(name: str) -> bytes | None:
    """Return the content cached under `name`, or None if it is missing, corrupt or untrusted."""
    for directory in _find_trusted_directories(create=False):
        with suppress(OSError), (directory / name).open("rb") as file:
            if _is_trusted(os.fstat(file.fileno())):
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == _compute_checksum(name, content):
                    return content
    return None


def write_entry(name: str, content: bytes) -> bool:
    """Cache `content` as `name` in the first writable directory; return False if there is none."""
    for directory in _find_trusted_directories(create=True):
        temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
        with suppress(OSError):
            try:
                with open(temporary_path, "xb", opener=_open_with_private_write) as file:
                    file.write(_compute_checksum(name, content) + content)
                temporary_path.replace(directory / name)
            finally:
                temporary_path.unlink(missing_ok=True)
            return True
    return False


def acquire_lock(name: str, exit_stack: ExitStack) -> bool:
    """Lock `name` until `exit_stack` closes or the process exits; False if already locked."""
    for directory in _find_trusted_directories(create=True) if os.name == "posix" else ():
        with suppress(OSError), ExitStack() as opened:
            path = directory / f"{name}.lock"
            file = opened.enter_context(open(path, "ab", opener=_open_with_private_write))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError, PermissionError:
                return False
            exit_stack.push(opened.pop_all())
            return True
    return True
