"""Progress bars, for terminals and notebooks."""

import sys
from typing import Any

lazy from tqdm import tqdm

PROGRESS_DELAY = 2.0


def make_progress_bar(enabled: bool | None, **options: Any) -> Any:
    """Return a tqdm bar. If `enabled` is None, show it only interactively and after a delay."""
    # A notebook's stream is not a TTY, but supports redrawing a line.
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    options.setdefault("delay", 0 if enabled else PROGRESS_DELAY)
    return tqdm(
        leave=False, disable=not (is_interactive if enabled is None else enabled), **options
    )
