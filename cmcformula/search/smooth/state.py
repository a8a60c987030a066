"""The state of the Newton solver, and the computation of one Newton step."""

import math
from typing import Annotated, Any

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import add_multiple, copy, dot, fill, invert_cholesky, multiply_matvec
from cmcformula.kernels.routine import Routine, run_routine
from cmcformula.kernels.structs import ArrayType, Indices, Matrix, Struct, Vector, make_record_type
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.point import EvaluationPoint
from cmcformula.search.tree.state import FitRequest

# Separation makes the Hessian singular; a ridge just above rounding error regularises it.
_RIDGE, _MAX_RIDGE = 1e-13, 1e-7

NEWTON_STATE = make_record_type(
    predicted_decrease=float,  # the decrease in loss that the Newton step predicts
    is_separated=bool,  # whether any iterate of this fit had separated terms
    tried_scaling=bool,  # see newton._try_scaling_coefficients
    start_loss=float,  # at the cold start; a warm start far above it is rejected
    curvature=float,  # the Hessian's typical diagonal entry at the cold start
    max_request_work=float,  # the work units of the most expensive likelihood operation
)


class NewtonSolver(Struct):
    request: FitRequest
    point: EvaluationPoint  # shares the request's columns and coefficients
    likelihood: Routine  # serves point.request
    fallback: Routine  # serves `request` in Python
    x_view: ColumnView  # shared with `likelihood`
    n_extra: int
    stride: int
    columns: Indices  # the design columns of the request's parameters
    fit_state: Annotated[Any, ArrayType(NEWTON_STATE, 0)]
    start: Vector  # of the leading coefficients; the others start at zero
    rounding_error: float  # the rounding error of a loss
    barrier_gap: float  # see SmoothObjective; 0 if the domain has no boundary
    defers_hessian: bool
    ridged_hessian: Matrix
    ridge: Vector
    half_step: Vector
    accepted_coef: Vector
    previous_coef: Vector


@kernel
def evaluate_request(newton: NewtonSolver, operation: int) -> None:
    evaluation, fit_state = newton.point.request, newton.fit_state
    evaluation["operation"], evaluation["work_units"] = operation, 0.0
    run_routine(newton.likelihood)
    evaluation["has_new_columns"] = False
    newton.request.task["work_units"] += evaluation["work_units"]
    fit_state["max_request_work"] = max(fit_state["max_request_work"], evaluation["work_units"])


@kernel
def factorise_hessian(newton: NewtonSolver) -> bool:
    """Set `request.inverse` to the inverse Cholesky factor of Hessian + ridge; False on failure."""
    k, hessian, ridged = newton.request.task["count"], newton.point.hessian, newton.ridged_hessian
    ridge_fraction, min_curvature = _RIDGE, 1e-5 * newton.fit_state["curvature"]
    while ridge_fraction <= _MAX_RIDGE:
        newton.request.task["work_units"] += 100 + k * k * (2 + 0.05 * k)
        for j in range(k):
            copy(hessian[j, : j + 1], ridged[j, : j + 1])
            newton.ridge[j] = ridge_fraction * (hessian[j, j] + min_curvature)
            ridged[j, j] += newton.ridge[j]
        if invert_cholesky(ridged, k, newton.request.inverse):
            return True
        ridge_fraction *= 100
    return False


@kernel
def solve_newton_step(newton: NewtonSolver) -> None:
    """Set `point.step` and `predicted_decrease`, which is inf if the step is not finite."""
    k, inverse = newton.request.task["count"], newton.request.inverse
    half, step = newton.half_step[:k], newton.point.step[:k]
    multiply_matvec(inverse, newton.point.gradient[:k], half)
    fill(step, 0.0)
    for j in range(k):
        add_multiple(inverse[j], -half[j], step[: j + 1])
    decrease = dot(half, half)
    newton.fit_state["predicted_decrease"] = decrease if decrease < math.inf else math.inf
