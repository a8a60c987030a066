"""Fits a node's model from the data, which resets its inherited bounds."""

import math

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import (
    add_rows,
    compute_covariance_rows,
    copy,
    dot,
    fill,
    find_max_product,
    multiply_matvec,
    scale,
)
from cmcformula.kernels.routine import run_routine
from cmcformula.kernels.structs import Vector
from cmcformula.numerics.linalg import ALIAS_TOLERANCE
from cmcformula.search.tree.state import FREE, IN, PRUNED, Status, TreeState

# Variances are inflated by this fraction, which exceeds their rounding error. Wald costs decrease
# as variances increase, so the costs remain lower bounds after any number of updates.
_VARIANCE_INFLATION = 3e-14
# A column adds rank; depends only on fixed columns and its unit's; or depends on other free units.
_INDEPENDENT, _REDUNDANT, _DEPENDENT = range(3)


@kernel
def _orthogonalise_vector(tree: TreeState, rank: int, vector: Vector) -> None:
    """Project the basis out of `vector`, and write its coordinates to `workspace.projection`."""
    basis, projection = tree.workspace.basis, tree.workspace.projection[:rank]
    step = tree.workspace.buffer[:rank]
    fill(projection, 0.0)
    for _ in range(2):
        multiply_matvec(basis, vector, step)
        for j in range(rank):
            projection[j] += step[j]
            step[j] = -step[j]
        add_rows(basis, tree.design.index_range, step, 0, vector)


@kernel
def _extend_basis(tree: TreeState, n_fixed: int, rank: int, column: int) -> int:
    """Add a column to the orthonormal basis, unless it is aliased (by the rule of `linalg`)."""
    design, workspace, inverse = tree.design, tree.workspace, tree.request.inverse
    if rank == design.factor.shape[1]:
        return _DEPENDENT
    vector, relation, norms = workspace.basis[rank], inverse[rank], workspace.norms
    copy(design.factor[column], vector)
    _orthogonalise_vector(tree, rank, vector)
    fill(relation, 0.0)
    add_rows(inverse, design.index_range, workspace.projection[:rank], 0, relation[:rank])
    relation[rank], norms[rank] = -1.0, design.norm[column]
    length = math.sqrt(dot(vector, vector))
    tolerance = ALIAS_TOLERANCE * find_max_product(relation[: rank + 1], norms)
    if length > tolerance:
        scale(vector, 1 / length, vector)
        scale(relation[: rank + 1], -1 / length, relation[: rank + 1])
        return _INDEPENDENT
    for j in range(n_fixed, rank):
        if design.unit[tree.request.column[j]] != design.unit[column]:
            length += abs(relation[j]) * norms[j]
    return _DEPENDENT if length > ALIAS_TOLERANCE * design.norm[column] else _REDUNDANT


@kernel
def list_columns(tree: TreeState, status: Status, with_free: bool) -> int:
    """Write a node's independent columns to the request, fixed ones first, and build their basis.

    Return a free unit whose contribution to the rank depends on other free units, or -1.
    """
    design, task = tree.design, tree.request.task
    columns, coef = tree.request.column, tree.request.coef
    decompose, rank, dependent_unit = design.is_least_squares or design.has_aliasing, 0, -1
    for free in (False, True):
        task["n_fixed"] = rank
        for column in range(len(design.unit)):
            state = IN if column < design.n_leading else status[design.unit[column]]
            if (with_free and state >= FREE) if free else state == IN:
                kind = _extend_basis(tree, task["n_fixed"], rank, column) if decompose else 0
                if kind == _INDEPENDENT:
                    columns[rank], coef[rank] = column, tree.workspace.last_coef[column]
                    rank += 1
                elif kind == _DEPENDENT and free:
                    dependent_unit = design.unit[column]
    task["count"], task["has_warm_start"] = rank, True
    work = 0.3 * rank * rank * design.factor.shape[1] if decompose else 0.0
    tree.progress["work_units"] += 2 * len(design.unit) + work
    return dependent_unit


@kernel
def list_inherited_columns(tree: TreeState, depth: int) -> None:
    """Write the frame's columns to `tree.request`, fixed ones first, with a warm start."""
    frame, request = tree.stack.frame[depth], tree.request
    k, m = frame["n_columns"], frame["n_free"]
    for c in range(k):
        index = c - m if c >= m else c + k - m
        request.column[index] = tree.stack.column[depth, c]
        request.coef[index] = tree.stack.coef[depth, c]
    request.task["count"], request.task["n_fixed"], request.task["has_warm_start"] = k, k - m, True


@kernel
def fit_requested_columns(
    tree: TreeState, depth: int, loss_cutoff: float, needs_bounds: bool
) -> None:
    """Fit `tree.request`, and set the frame's bounds. A least squares residual goes in basis[k]."""
    design, request, task = tree.design, tree.request, tree.request.task
    frame, k = tree.stack.frame[depth], task["count"]
    if design.is_least_squares:
        residual, coef = tree.workspace.basis[k], request.coef[:k]
        copy(design.factor[len(design.unit)], residual)
        _orthogonalise_vector(tree, k, residual)
        fill(coef, 0.0)
        add_rows(request.inverse, design.index_range, tree.workspace.projection[:k], 0, coef)
        task["loss"] = task["base"] = frame["lower_bound"] = dot(residual, residual)
        task["shrink"], task["kappa"], task["has_failed"] = 1.0, 0.0, False
    else:
        is_approximate, task["prune_cutoff"] = tree.incumbents.is_approximate, -math.inf
        task["work_units"] = 0.0
        task["loss_cutoff"] = math.inf if is_approximate else loss_cutoff
        task["needs_bounds"] = needs_bounds and not is_approximate
        for size in range(frame["min_size"], frame["max_size"] + 1):
            if tree.stack.cutoff_slack[depth, size] != PRUNED:
                task["prune_cutoff"] = max(task["prune_cutoff"], tree.incumbents.cutoff[size])
        run_routine(tree.fit)
        for c in range(k):
            tree.workspace.last_coef[request.column[c]] = request.coef[c]
        if is_approximate and not task["has_failed"]:
            task["base"], task["shrink"], task["kappa"] = task["loss"], 1.0, 0.0
        frame["lower_bound"] = max(frame["lower_bound"], task["lower_bound"])
        tree.progress["work_units"] += task["work_units"]
        if needs_bounds:
            tree.progress["fit_work"] += 0.1 * (task["work_units"] - tree.progress["fit_work"])
    frame["base"], frame["shrink"], frame["kappa"] = task["base"], task["shrink"], task["kappa"]
    frame["path_cost"], frame["free_at_fit"] = 0.0, k - task["n_fixed"]


@kernel
def store_fit(tree: TreeState, depth: int) -> None:
    """Copy the fit from `tree.request` to `tree.stack` at `depth`, free columns first."""
    stack, request, frame = tree.stack, tree.request, tree.stack.frame[depth]
    n_fixed, k = request.task["n_fixed"], request.task["count"]
    order, m = tree.workspace.order[:k], k - n_fixed
    frame["n_free"], frame["n_columns"] = m, m if tree.design.is_least_squares else k
    frame["has_diagonal"], frame["has_empty"] = False, True
    for c in range(k):
        order[c] = n_fixed + c if c < m else c - m
        stack.column[depth, c] = request.column[order[c]]
        stack.coef[depth, c] = request.coef[order[c]]
    copy(request.column[:n_fixed], stack.sequence[depth, :n_fixed])
    fill(stack.has_dual[depth, frame["min_size"] : frame["max_size"] + 1], False)
    cov = stack.cov[depth]
    compute_covariance_rows(request.inverse, order, m, tree.workspace.buffer, cov)
    for c in range(m):
        cov[c, c] *= 1 + _VARIANCE_INFLATION
        stack.fit_variance[depth, c] = cov[c, c]
