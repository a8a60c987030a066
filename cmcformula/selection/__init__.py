"""Model selection on arrays: the core shared by `cmc` and the resampling methods."""

from cmcformula.selection.selector import Selector

__all__ = ["Selector"]
