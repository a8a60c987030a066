"""Submodel fits by Newton's method, warm-started and stopped once the cutoff test is decided.

It terminates only at a point for which `certificate` gives a dual bound. If it finds none, or
cannot compute a required exact loss, it falls back on the likelihood's `fit` in Python.
"""

import math

from cmcformula.kernels.decorators import entry_point, kernel
from cmcformula.kernels.dense import copy, fill, scale
from cmcformula.kernels.routine import run_routine
from cmcformula.search.smooth.certificate import (
    bound_submodels,
    compute_dual_bound,
    is_dual_feasible,
)
from cmcformula.search.smooth.point import CURVATURE, EVALUATE
from cmcformula.search.smooth.state import (
    NewtonSolver,
    evaluate_request,
    factorise_hessian,
    solve_newton_step,
)
from cmcformula.search.smooth.whitening import unwhiten_fit, whiten_columns

# Termination status: at the optimum, stopped early with a sufficient dual bound, or failed.
_CONVERGED, _BOUNDED, _FAILED = range(3)
# Tolerances on the predicted decrease: for an exact loss, submodel bounds and a dual bound.
_EXACT_DECREASE, _SUBMODEL_DECREASE, _BOUND_DECREASE = 1e-10, 3e-3, 0.1
# A term with loss < _SEPARATED_LOSS is separated; an exact loss uses _STRICT_SEPARATED_LOSS.
_SEPARATED_LOSS, _STRICT_SEPARATED_LOSS = 1e-6, 1e-14
# If the loss's rounding error exceeds this, the kernel cannot rank models of similar loss.
_MAX_ROUNDING_ERROR = 1e-4
_MAX_WARM_PASSES, _MAX_COLD_PASSES = 40, 200
_BARRIER_STAGES = 9
# The minimum step fraction in each of the first four backtracking iterations.
_MIN_STEP_FRACTION = 0.15
# A loss below this, with some terms separated, indicates complete separation.
_COMPLETE_SEPARATION_LOSS = 0.3
# Reuse the Hessian with at least _REUSE_MIN_COLUMNS columns, while the predicted decrease is below
# _REUSE_MAX_DECREASE and its ratio to the previous one is below _REUSE_MAX_RATIO.
_REUSE_MIN_COLUMNS, _REUSE_MAX_DECREASE, _REUSE_MAX_RATIO = 12, 5.0, 0.1
# Recoded columns have equal norms, so the ratio of their initial curvatures rarely exceeds this.
_MAX_CURVATURE_RATIO = 1e3


@entry_point
def fit_submodel(newton: NewtonSolver) -> None:
    """Serve the FitRequest: try a warm start, a cold start, then a barrier method if applicable."""
    task, evaluation = newton.request.task, newton.point.request
    evaluation["count"], evaluation["has_new_columns"] = task["count"], True
    evaluation["barrier"], evaluation["n_free"] = 0.0, task["count"] - task["n_fixed"]
    task["loss"], task["has_failed"], task["lower_bound"] = math.inf, False, 0.0
    task["base"], task["shrink"], task["kappa"] = 0.0, 1.0, math.inf
    status = _FAILED
    whiten_columns(newton)
    if task["has_warm_start"] and newton.fit_state["curvature"] > 0:
        status = _minimise_loss(newton, True)
    if status == _FAILED:
        _reset_coefficients(newton)
        status = _minimise_loss(newton, False)
    if status != _FAILED:
        task["lower_bound"] = max(compute_dual_bound(newton), 0.0)
        if status == _CONVERGED and newton.rounding_error < _MAX_ROUNDING_ERROR:
            task["loss"] = max(evaluation["loss"], 0.0)
        if task["needs_bounds"] and 0 < task["lower_bound"] < task["prune_cutoff"]:
            bound_submodels(newton)
    elif newton.barrier_gap > 0:
        task["lower_bound"] = _follow_central_path(newton)
        status = _BOUNDED if task["lower_bound"] > 0 else _FAILED
    needs_loss = task["loss"] == math.inf and task["lower_bound"] <= task["loss_cutoff"]
    if status == _FAILED or needs_loss:
        run_routine(newton.fallback)
    if status == _FAILED and not factorise_hessian(newton):
        for j in range(task["count"]):
            fill(newton.request.inverse[j], 0.0)
            newton.request.inverse[j, j] = 1.0
    unwhiten_fit(newton)


@kernel
def _reset_coefficients(newton: NewtonSolver) -> None:
    coef = newton.point.coef[: newton.request.task["count"]]
    fill(coef, 0.0)
    copy(newton.start, coef[: len(newton.start)])


@kernel
def _compute_typical_curvature(newton: NewtonSolver) -> float:
    """Return the Hessian's mean diagonal entry, capped in case an outlier inflates some entries."""
    k, mean, smallest = newton.point.request["count"], 0.0, math.inf
    for j in range(k):
        diagonal = newton.point.hessian[j, j]
        mean, smallest = mean + diagonal / k, min(smallest, diagonal) if diagonal > 0 else smallest
    return min(mean, _MAX_CURVATURE_RATIO * smallest)


@kernel
def _evaluate_loss(newton: NewtonSolver, needs_hessian: bool) -> float:
    evaluation = newton.point.request
    evaluation["separated_loss"], evaluation["needs_hessian"] = 0.0, needs_hessian
    evaluation["is_separated"] = evaluation["is_downweighted"] = False
    evaluate_request(newton, EVALUATE)
    newton.fit_state["is_separated"] |= evaluation["is_separated"] and evaluation["loss"] < math.inf
    return evaluation["loss"]


@kernel
def _find_step(newton: NewtonSolver, can_downweight: bool) -> float:
    """Compute the Newton step; return its predicted decrease, or inf if factorisation fails."""
    evaluation, fit_state = newton.point.request, newton.fit_state
    if not evaluation["needs_hessian"]:
        evaluation["can_downweight"] = can_downweight
        evaluate_request(newton, CURVATURE)
    if not fit_state["curvature"] > 0:
        fit_state["start_loss"] = evaluation["loss"]
        fit_state["curvature"] = _compute_typical_curvature(newton)
    if not factorise_hessian(newton):
        return math.inf
    solve_newton_step(newton)
    return fit_state["predicted_decrease"]


@kernel
def _try_cached_hessian(newton: NewtonSolver, last_decrease: float) -> tuple[bool, bool]:
    """Return (take the step from the cached Hessian, terminate here with submodel bounds)."""
    solve_newton_step(newton)
    task, decrease = newton.request.task, newton.fit_state["predicted_decrease"]
    dual_bound = compute_dual_bound(newton)
    is_decided, is_pruned = dual_bound > task["loss_cutoff"], dual_bound >= task["prune_cutoff"]
    tolerance = 0.1 * (_get_bound_tolerance(newton) if is_decided else _EXACT_DECREASE)
    is_converging = tolerance < decrease < _REUSE_MAX_RATIO * last_decrease
    is_last = task["needs_bounds"] and decrease <= tolerance and dual_bound < task["prune_cutoff"]
    return is_converging and not (is_decided and is_pruned), is_last


@kernel
def _get_bound_tolerance(newton: NewtonSolver) -> float:
    return _SUBMODEL_DECREASE if newton.request.task["needs_bounds"] else _BOUND_DECREASE


@kernel
def _check_termination(newton: NewtonSolver) -> int:
    """Return _CONVERGED or _BOUNDED if the fit can terminate at this point, or else _FAILED."""
    task, evaluation = newton.request.task, newton.point.request
    decrease = newton.fit_state["predicted_decrease"]
    tolerance = _EXACT_DECREASE + 0.1 * newton.rounding_error
    if evaluation["barrier"] > 0:
        return _CONVERGED if decrease <= tolerance else _FAILED
    if evaluation["loss"] <= tolerance:
        return _CONVERGED
    dual_bound = compute_dual_bound(newton)
    is_accurate = decrease <= _get_bound_tolerance(newton) or dual_bound >= task["prune_cutoff"]
    is_decided = is_accurate and dual_bound > task["loss_cutoff"]
    if not ((decrease <= tolerance or is_decided) and is_dual_feasible(newton)):
        return _FAILED
    if decrease <= tolerance and evaluation["separated_loss"] <= 10 * tolerance:
        return _CONVERGED
    if is_decided or evaluation["separation_tol"] == _STRICT_SEPARATED_LOSS:
        return _BOUNDED
    evaluation["separation_tol"] = _STRICT_SEPARATED_LOSS
    return _FAILED


@kernel
def _try_scaling_coefficients(newton: NewtonSolver, loss: float) -> bool:
    """Try scaling up all coefficients, which takes the loss to 0 under complete separation.

    Runs once per fit. If it returns True, the point must be re-evaluated, even if it is unchanged.
    """
    evaluation, k = newton.point.request, newton.request.task["count"]
    if newton.fit_state["tried_scaling"]:
        return False
    coef, newton.fit_state["tried_scaling"] = newton.point.coef[:k], True
    copy(coef, newton.accepted_coef[:k])
    scale(coef, 64.0, coef)
    evaluation["needs_hessian"] = False
    evaluate_request(newton, EVALUATE)
    if not evaluation["loss"] < 0.01 * loss:
        copy(newton.accepted_coef[:k], coef)
    return True


@kernel
def _minimise_loss(newton: NewtonSolver, is_warm: bool) -> int:
    """Run Newton's method with backtracking from `point.coef`; return the termination status."""
    evaluation, fit_state, k = newton.point.request, newton.fit_state, newton.request.task["count"]
    coef, accepted = newton.point.coef[:k], newton.accepted_coef[:k]
    previous_loss, predicted, halvings, step_length = math.inf, 0.0, 0, 1.0
    evaluation["separation_tol"] = _SEPARATED_LOSS
    fit_state["is_separated"] = fit_state["tried_scaling"] = False
    # If barrier == 0, slow convergence means that the iterate is at the domain boundary.
    is_short_run = is_warm or (newton.barrier_gap > 0 and evaluation["barrier"] == 0)
    defers, reuses_hessian = newton.defers_hessian and k >= _REUSE_MIN_COLUMNS, False
    copy(coef, accepted)
    for _ in range(_MAX_WARM_PASSES if is_short_run else _MAX_COLD_PASSES):
        loss, decrease, is_last = _evaluate_loss(newton, not defers), math.inf, False
        if is_warm and not loss < 2 * fit_state["start_loss"] + 1 and previous_loss == math.inf:
            break
        if loss < previous_loss - 1e-4 * predicted + newton.rounding_error + 1e-14 * abs(loss):
            if reuses_hessian:
                reuses_hessian, is_last = _try_cached_hessian(newton, predicted)
            decrease = fit_state["predicted_decrease"]
            if not reuses_hessian:
                # Bounds need a downweighted Hessian, which is invalid for further steps.
                decrease = _find_step(newton, is_last)
        if decrease == math.inf and not evaluation["is_downweighted"]:
            if previous_loss == math.inf or halvings > (3 if is_warm else 40):
                break
            # Minimise the quadratic that interpolates the initial slope and this loss.
            denominator = 2 * predicted + loss - previous_loss
            fraction = predicted / denominator if loss > previous_loss else 0.5
            fraction = max(fraction, _MIN_STEP_FRACTION) if halvings < 4 and fraction > 0 else 0.1
            for j in range(k):
                coef[j] = accepted[j] + fraction * (coef[j] - accepted[j])
            predicted, halvings = predicted * fraction, halvings + (step_length <= 1)
            step_length, reuses_hessian = step_length * fraction, False
            continue
        # A predicted decrease far above the loss means that a row has a large warm-start residual.
        if is_warm and math.inf > decrease > 10 * loss + 1:
            break
        is_small = _EXACT_DECREASE < loss < _COMPLETE_SEPARATION_LOSS
        if is_small and fit_state["is_separated"] and _try_scaling_coefficients(newton, loss):
            previous_loss, predicted, halvings, reuses_hessian = math.inf, 0.0, 0, False
            continue
        status = _FAILED if reuses_hessian or decrease == math.inf else _check_termination(newton)
        if status != _FAILED:
            return status
        if evaluation["is_downweighted"]:
            continue
        # An actual decrease above the predicted one indicates a flat tail, as under separation.
        in_tail = step_length == 1 and 1.2 * predicted < previous_loss - loss < math.inf
        step_length = 1.0 if not in_tail else 16.0 if decrease < 1e-4 * loss else 4.0
        previous_loss, predicted, halvings = loss, decrease, 0
        is_quadratic = decrease < _REUSE_MAX_DECREASE and not in_tail
        reuses_hessian = defers and is_quadratic and evaluation["barrier"] == 0
        for j in range(k):
            accepted[j] = coef[j]
            coef[j] += step_length * newton.point.step[j]
    copy(accepted, coef)
    return _FAILED


@kernel
def _follow_central_path(newton: NewtonSolver) -> float:
    """Follow the barrier's central path to a boundary optimum; return a lower bound, or 0.

    The barrier's excess over the minimum loss scales as a power of its weight: 1, or as low as 1/3
    under separation. Even for a power of 1/20, the excess is below ten times the decrease in loss
    from the last tenfold reduction of the weight.
    """
    evaluation, coef, status = newton.point.request, newton.point.coef, _FAILED
    previous_loss = last_loss = math.inf
    _reset_coefficients(newton)
    for stage in range(_BARRIER_STAGES):
        for j in range(newton.request.task["count"]):
            # The optimum is linear in the barrier weight, so extrapolate by 0.1 of its last change.
            change = coef[j] - newton.previous_coef[j] if stage > 1 and status != _FAILED else 0.0
            newton.previous_coef[j], coef[j] = coef[j], coef[j] + 0.1 * change
        evaluation["barrier"] = 0.1 ** (stage + 1)
        status = _minimise_loss(newton, False)
        previous_loss, last_loss = last_loss, math.inf if status == _FAILED else evaluation["loss"]
    gap = newton.barrier_gap * 0.1**_BARRIER_STAGES + 10 * abs(previous_loss - last_loss)
    return last_loss - gap if gap < last_loss else 0.0
