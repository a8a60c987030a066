"""The forward bound for least squares: the best fit that adds up to two columns to fixed ones.

Bounds from the relaxation are weakest for the smallest sizes, especially on collinear data. Those
sizes are checked directly, on the Gram matrix with the fixed columns swept out. Successive children
fix prefixes of one column sequence, so they share the sweeps.

The Gram diagonal is initially reduced by more than the rounding error, so the sums of squares are
lower bounds under any collinearity. A sweep on a non-positive pivot gives NaN, which prunes
nothing.
"""

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import count_improving_pairs, sweep_column
from cmcformula.kernels.structs import Indices
from cmcformula.search.tree.state import TreeState


@kernel
def can_reach_cutoff(
    tree: TreeState, fixed: Indices, candidates: Indices, to_add: int, cutoff: float
) -> bool:
    """Return whether `fixed` plus `to_add` of the `candidates` may have a loss below `cutoff`.

    swept[level] has the first `level` columns of `swept_out` swept out; its last row is y's.
    """
    progress, swept, swept_out = tree.progress, tree.workspace.swept, tree.workspace.swept_out
    level = 0
    while level < min(len(fixed), progress["n_swept"]) and swept_out[level] == fixed[level]:
        level += 1
    for step in range(level, len(fixed)):
        sweep_column(swept[step], fixed[step], tree.workspace.buffer, swept[step + 1])
        swept_out[step], progress["n_swept"] = fixed[step], step + 1
        progress["work_units"] += 0.1 * swept[step].size
    gram = swept[len(fixed)]
    cross = gram[len(gram) - 1]
    required_decrease = cross[len(gram) - 1] - cutoff
    if not required_decrease >= 0:
        return True
    if to_add == 0:
        return False
    for c in candidates:
        if not cross[c] ** 2 < required_decrease * gram[c, c]:
            return True
    if to_add == 1:
        return False
    progress["work_units"] += 0.3 * len(candidates) ** 2
    return count_improving_pairs(gram, candidates, required_decrease, tree.workspace.buffer) > 0
