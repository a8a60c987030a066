"""Dual bounds on the loss from a point near the optimum, by convex duality.

Let the point have loss D, slopes g, curvatures h and curvature decay rates c (see `point`). Any
slopes u are dual feasible for a model if they are orthogonal to its columns and in the range of the
slope function. They then bound the model's loss from below by a sum over the loss terms. A
separated term gets u = 0, which lowers the bound by that term's loss.

*The fitted model.* The Newton step changes the linear predictors by Delta with predicted decrease
q, and u = g + h Delta is orthogonal to the columns. If the *maximum scaled step* max c |Delta| is
below 1, then u is in range and the model's loss is at least D - 2q. Termination requires this.

*Its submodels.* Let fixing some coefficients at zero have Wald cost Q in the quadratic model, with
predictor change Delta. For any tau, u = g + tau h Delta is orthogonal to the submodel's columns.
With the optimal tau, the bound is

    D + f(Q),   f(Q) = 2 (exp(-s) + s - 1) / kappa^2,   s = kappa sqrt(Q),

where kappa sqrt(Q) bounds every c |Delta|. Only free columns can be dropped, so kappa^2 is the
maximum leverage c^2 x'Vx, where V is the free columns' contribution to the covariance. Least
squares has kappa = 0. One row can dominate kappa; multiplying its h by w < 1 keeps the bound valid,
and multiplies its c by w. Before convergence the bound is D - 2q/e + (1 - e) f(Q), for any e that
is at least the maximum scaled step.

*The ridge* leaves a gradient residual ridge * step, so u is not exactly orthogonal. The error is
negligible if the ridge is a small fraction of the Hessian in every direction. Under separation some
directions have zero curvature, and the residual must then be within rounding error.
"""

import math

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import add_outer_rows, fill, sum_weighted_squares
from cmcformula.search.smooth.point import LEVERAGE, SCALED_STEP
from cmcformula.search.smooth.state import (
    NewtonSolver,
    evaluate_request,
    factorise_hessian,
    solve_newton_step,
)

# The scaled step of an outlier row can be below 1 through rounding error alone.
_MAX_SCALED_STEP = 0.9
_MAX_RIDGE_FRACTION = 1e-2
# ALIAS_TOLERANCE / 100.
_ROUNDING_TOLERANCE = 1e-13


@kernel
def _compute_ridge_fraction(newton: NewtonSolver) -> float:
    """Return trace(ridge * covariance), which bounds ridge / Hessian in every direction."""
    fraction, inverse = 0.0, newton.request.inverse
    for j in range(newton.request.task["count"]):
        fraction += sum_weighted_squares(inverse[j, : j + 1], newton.ridge)
    return fraction


@kernel
def _is_ridge_negligible(newton: NewtonSolver) -> bool:
    if _compute_ridge_fraction(newton) < _MAX_RIDGE_FRACTION:
        return True
    is_negligible = newton.fit_state["is_separated"]
    rounding = _ROUNDING_TOLERANCE * newton.fit_state["curvature"] ** 0.5
    for j in range(newton.request.task["count"]):
        is_negligible &= abs(newton.ridge[j] * newton.point.step[j]) <= rounding
    return is_negligible


@kernel
def compute_dual_bound(newton: NewtonSolver) -> float:
    """Return D - 2q - separated_loss - rounding_error: a dual bound if `is_dual_feasible`."""
    evaluation, decrease = newton.point.request, newton.fit_state["predicted_decrease"]
    return evaluation["loss"] - evaluation["separated_loss"] - 2 * decrease - newton.rounding_error


@kernel
def is_dual_feasible(newton: NewtonSolver) -> bool:
    if not _is_ridge_negligible(newton):
        return False
    evaluate_request(newton, SCALED_STEP)
    return newton.point.request["max_norm"] < _MAX_SCALED_STEP


@kernel
def bound_submodels(newton: NewtonSolver) -> None:
    """Set the task's base, shrink and kappa. Call directly after `is_dual_feasible` is True."""
    request, point, evaluation = newton.request, newton.point, newton.point.request
    task, k, max_scaled_step = request.task, request.task["count"], evaluation["max_norm"]
    for can_downweight in (True, False):
        for j in range(k):
            fill(point.covariance[j, :k], 0.0)
        add_outer_rows(request.inverse, task["n_fixed"], k, point.covariance)
        evaluation["can_downweight"], evaluation["is_downweighted"] = can_downweight, False
        evaluate_request(newton, LEVERAGE)
        squared_kappa = evaluation["max_norm"]
        if not evaluation["is_downweighted"]:
            break
        if not factorise_hessian(newton):
            return
        solve_newton_step(newton)
        if not is_dual_feasible(newton):
            return
        max_scaled_step = evaluation["max_norm"]
    # epsilon (e above) balances the error terms 2q/e and e f(Q), for a typical cutoff slack of 4.
    decrease = newton.fit_state["predicted_decrease"]
    ridge_fraction = _compute_ridge_fraction(newton)
    epsilon = max(max_scaled_step, math.sqrt(0.5 * decrease), 1e-4)
    if not (epsilon < 0.5 and squared_kappa < math.inf):
        return
    retained_loss = evaluation["loss"] - evaluation["separated_loss"]
    task["base"] = retained_loss - 2 * decrease / epsilon - newton.rounding_error
    task["shrink"], task["kappa"] = 1 - epsilon, math.sqrt(squared_kappa)
    if ridge_fraction < _MAX_RIDGE_FRACTION:
        task["shrink"] *= 1 - ridge_fraction
    else:
        # In a direction of zero curvature, the Wald cost comes entirely from the ridge.
        for j in range(k):
            task["base"] -= 10 * newton.ridge[j] * point.coef[j] ** 2
