"""The container of a saved model: strict JSON with a format version and a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from cmcformula.errors import CmcError
from cmcformula.files import write_atomically
from cmcformula.json_values import JsonObject, make_corruption_error
from cmcformula.version import __version__

FORMAT = "cmcformula model"
# Increment on any change that an older release would misread. All earlier versions must still load.
FORMAT_VERSION = 3


def write_model_file(path: str | os.PathLike[str], content: JsonObject) -> Path:
    """Write `content` atomically, with the format version and a checksum."""
    file = _resolve_path(path)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": __version__}
    document = header | content
    text = json.dumps(document | {"sha256": compute_checksum(document)}, allow_nan=False, indent=1)
    write_atomically(file, f"{text}\n".encode())
    return file


def read_model_file(path: str | os.PathLike[str]) -> JsonObject:
    """Read the file at `path`, and validate its format, version and checksum."""
    file = _resolve_path(path)
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise CmcError(f"cannot read {file}: {error.strerror}; check the path") from error
    except (ValueError, RecursionError) as error:
        raise CmcError(
            f"{file} is damaged, or is not a saved model: it is not valid JSON ({error}). load "
            "requires a file written by fit.save; restore a backup, or refit and save"
        ) from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise CmcError(
            f"{file} is damaged, or is not a saved model; load requires a file written by fit.save"
        )
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise make_corruption_error("it has no format version")
    if version > FORMAT_VERSION:
        raise CmcError(
            f"{file} has format version {version}, which is newer than the {FORMAT_VERSION} that "
            f"cmcformula {__version__} reads; upgrade cmcformula"
        )
    if document.pop("sha256", None) != compute_checksum(document):
        raise make_corruption_error("its sha256 checksum does not match its contents")
    return document


def compute_checksum(document: JsonObject) -> str:
    """Hash the canonical JSON, which ignores whitespace, key order and 1 versus 1.0."""

    def parse_number(text: str) -> float:
        return float(text) or 0.0

    values = json.loads(json.dumps(document), parse_int=parse_number, parse_float=parse_number)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _resolve_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise CmcError(f"path must be a file name such as 'model.json', not {path!r}")
    return Path(path).expanduser()
