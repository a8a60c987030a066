"""Preallocates one worker's arrays, since the tree kernels cannot allocate."""

import numpy as np

from cmcformula.kernels.structs import get_fields
from cmcformula.numerics.linalg import Floats
from cmcformula.search.layout import TreeLayout
from cmcformula.search.tree.state import CHILD, FRAME, STATUS, NodeStack, TreeColumns, TreeWorkspace

# A node with more free columns than this uses forward branching.
_MAX_FREE_COLUMNS = 600
# A deeper path is converted to open nodes, and resumed from the deepest.
_STACK_BYTES = 128 << 20
# For `tree.forward_bound`.
_SWEPT_BYTES, _GRAM_ERROR = 16 << 20, 1e-13


def allocate_arrays(layout: TreeLayout) -> tuple[NodeStack, TreeWorkspace]:
    design, sizes = layout.design, layout.size_count
    units, p, q = len(design.unit_start) - 1, len(design.unit), design.factor.shape[1]
    rank = min(p, design.n_rows) + 1
    m = min(rank, _MAX_FREE_COLUMNS + 1)
    k = m if design.is_least_squares else rank
    n_empty = int((np.diff(design.unit_start) == 0).sum())
    children = units if design.has_aliasing else min(units, m + n_empty)
    depth = int(np.clip(_STACK_BYTES // (8 * m * (k + m + children)), 2, children + 2))
    stack = NodeStack(
        frame=np.zeros(depth, FRAME),
        status=np.empty((depth, units), STATUS),
        cutoff_slack=np.empty((depth, sizes)),
        column=np.empty((depth, rank), np.int64),
        coef=np.empty((depth, rank)),
        cov=np.empty((depth, m, k)),
        variance=np.empty((depth, m)),
        fit_variance=np.empty((depth, m)),
        sequence=np.empty((depth, rank), np.int64),
        child_index=np.empty((depth, m), np.int64),
        child=np.empty((depth, children), CHILD),
        diagonal=np.empty((depth, m)),
        dual=np.empty((depth, m, m)),
        child_cost=np.empty((depth, m, children)),
        has_dual=np.zeros((depth, sizes), bool),
    )
    arrays: dict[str, np.ndarray] = {
        "last_coef": np.zeros(p),
        "matrix_buffers": np.empty((2, m, k)),
        "basis": np.empty((rank, q)),
        "coordinates": np.empty((rank, len(design.gram))),
        "swept": _allocate_swept_grams(design),
    }
    # Every other field is a vector by column, unit or coordinate.
    for name, (kind, _) in get_fields(TreeWorkspace).items():
        arrays.setdefault(name, np.empty(max(p, units, q) + 9, kind.dtype))
    return stack, TreeWorkspace(**arrays)


def _allocate_swept_grams(design: TreeColumns) -> Floats:
    factor, n_leading, p = design.factor, design.n_leading, len(design.factor)
    levels = min(p, _SWEPT_BYTES // (8 * p * p)) if design.is_least_squares else 0
    swept = np.empty((levels, p, p))
    if levels:
        # Project out the intercept first, so that the response's mean causes no cancellation.
        swept[0] = factor[:, n_leading:] @ factor[:, n_leading:].T
        swept[0, :n_leading, :n_leading] = 1.0
        swept[0, range(p), range(p)] *= 1 - _GRAM_ERROR
    return swept
