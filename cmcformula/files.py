"""Atomic replacement of the files that the package writes."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from cmcformula.errors import CmcError


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, or raise CmcError and leave any existing file unchanged.

    Symbolic links are followed, and an existing file keeps its permissions.
    """
    try:
        target = path.resolve()
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise CmcError(
                f"cannot write {path}: it is read-only or not a regular file; choose another path"
            )
        with TemporaryDirectory(prefix=".saving-", dir=target.parent) as directory:
            temporary_file = Path(directory, "content")
            with temporary_file.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            if target.exists():
                shutil.copymode(target, temporary_file)
            temporary_file.replace(target)
    except OSError as error:
        raise CmcError(f"cannot write {path}: {error.strerror}; choose another path") from error
