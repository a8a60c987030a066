"""The interface between the search and the routine of a concave log-likelihood.

The loss is -2 loglik minus a constant. It is a sum of non-negative *terms*, such as rows or risk
sets. The gradient and Hessian are those of half the loss.

A term's *curvature decay rate* c limits how fast its curvature can decrease. For a row with slope g
and curvature h in its linear predictor, the curvature at slope u is at least h - c |u - g|. For a
log-sum-exp, c = 1 for each member, with x centred at the term's weighted mean of x.
`certificate` derives dual bounds from this guarantee.

The routine performs `operation` on the first `count` entries of `EvaluationPoint.column`:

EVALUATE     At `coef`, set `loss` (infinite outside the domain), `gradient` and, if
             `needs_hessian`, the full symmetric `hessian`. The last two may omit terms whose loss
             and curvature are below `separation_tol`. If so, set `separated_loss` to their loss,
             and set `is_separated`. Otherwise separated models are fitted in Python.
SCALED_STEP  Set `max_norm` to max c |x' step| over the terms retained by the last EVALUATE.
LEVERAGE     Set `max_norm` to max c^2 x' covariance x likewise. If `can_downweight`, it may instead
             multiply some terms' curvatures and decay rates by factors below 1, rewrite `hessian`,
             and set `is_downweighted`; SCALED_STEP and LEVERAGE are then requested again.
CURVATURE    Only if the objective `defers_hessian`: set the `hessian` that the last EVALUATE
             omitted. If `can_downweight`, it may be downweighted likewise, for a node with `n_free`
             free columns.

Each operation adds its approximate compiled run time, in nanoseconds, to `work_units`.
"""

from typing import Annotated, Any

from cmcformula.kernels.structs import ArrayType, Indices, Matrix, Struct, Vector, make_record_type

EVALUATE, SCALED_STEP, LEVERAGE, CURVATURE = range(4)

REQUEST = make_record_type(
    operation=int,
    count=int,
    n_free=int,
    has_new_columns=bool,  # the columns differ from those of the last operation
    needs_hessian=bool,
    can_downweight=bool,
    separation_tol=float,
    barrier=float,  # the weight of the logarithmic barrier at the domain boundary, if any
    # Outputs.
    loss=float,
    separated_loss=float,
    is_separated=bool,
    max_norm=float,
    is_downweighted=bool,
    work_units=float,
)


class EvaluationPoint(Struct):
    """The coefficients at which the likelihood is evaluated. Arrays can be longer than `count`."""

    request: Annotated[Any, ArrayType(REQUEST, 0)]
    column: Indices
    coef: Vector
    gradient: Vector
    hessian: Matrix
    step: Vector
    covariance: Matrix
