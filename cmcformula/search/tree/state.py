"""The records and Structs that hold the state of the tree kernels."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.kernels.routine import Routine
from cmcformula.kernels.structs import (
    ArrayType,
    FlagMatrix,
    Flags,
    IndexMatrix,
    Indices,
    Matrices,
    Matrix,
    Struct,
    Vector,
    make_record_type,
)

# The status of a unit at a node. The last two are free, subject to at least one unit so marked
# being in, or out, respectively. AT_LEAST_ONE_OUT + i marks the unit of child i.
OUT, IN, FREE, AT_LEAST_ONE_IN, AT_LEAST_ONE_OUT = range(5)
STATUS = np.int16
type Status = Annotated[NDArray[Any], ArrayType(STATUS, 1)]
type Statuses = Annotated[NDArray[Any], ArrayType(STATUS, 2)]
type Ranks = Annotated[NDArray[Any], ArrayType(np.int32, 1)]

# The cutoff_slack of a size that is pruned at this node.
PRUNED = -1.0
# The values of stop_reason.
FINISHED, PAUSED, BUFFERS_FULL, STACK_FULL = range(4)

FRAME = make_record_type(
    size=int,  # of the relaxation, which contains every fixed and free unit
    n_free=int,  # the free column count
    n_columns=int,  # free columns, plus fixed ones unless is_least_squares
    has_empty=bool,  # some free unit may add no column
    n_children=int,
    next_child=int,  # the next child to explore; children are explored in reverse order
    min_size=int,  # the active sizes lie in min_size..max_size
    max_size=int,
    lower_bound=float,  # no model of the node has a lower loss
    # At Wald cost Q from the relaxation, loss >= base + shrink * f(path_cost + Q, kappa).
    base=float,
    shrink=float,
    kappa=float,
    path_cost=float,
    free_at_fit=int,  # n_free at the node or ancestor whose fit gave these values
    entry_work=float,  # work_units when the node was created
    has_diagonal=bool,
)
CHILD = make_record_type(
    unit=int,
    first_column=int,  # the unit's first column in the frame
    width=int,
    min_dropped=int,  # columns dropped with the unit, including its dependants'
    max_dropped=int,  # columns of this child and the later ones
    cost=float,  # the Wald cost of dropping the unit with its dependants
)
PROGRESS = make_record_type(
    depth=int,
    n_open=int,  # nodes in the queue
    n_solutions=int,
    n_swept=int,  # valid levels of TreeWorkspace.swept
    min_dual_columns=int,  # the minimum n_free for the perspective bound
    work_units=float,  # approximate nanoseconds of compiled run time
    work_limit=float,
    fit_work=float,  # the work units of a typical fit
    stop_reason=int,
)
FIT_TASK = make_record_type(
    count=int,  # columns to fit, of which the first n_fixed are fixed
    n_fixed=int,
    has_warm_start=bool,  # FitRequest.coef holds starting values
    needs_bounds=bool,
    loss_cutoff=float,  # the exact loss is not needed if the dual bound exceeds this
    prune_cutoff=float,  # submodel bounds are not needed if the dual bound reaches this
    # Outputs. `loss` is infinite if not computed; `has_failed` means that the fit did not converge.
    loss=float,
    has_failed=bool,
    lower_bound=float,  # as in FRAME
    base=float,
    shrink=float,
    kappa=float,
    work_units=float,
)
type Record = Any


class TreeColumns(Struct):
    """The design columns, each stored as a matrix row. Those in every model come first."""

    factor: Matrix  # in the coordinates of a QR decomposition; the last row is the response
    gram: Matrix  # factor @ factor', or empty if too large or unused
    norm: Vector  # the norm before centring, which scales the aliasing tolerance
    unit: Indices  # the unit of each column
    unit_start: Indices  # unit u has columns unit_start[u] to unit_start[u + 1] - 1
    index_range: Indices  # the identity permutation 0, 1, 2, ...
    n_leading: int  # columns in every model
    n_rows: int
    has_groups: bool  # some unit has several columns
    has_aliasing: bool  # some columns may depend on others
    is_least_squares: bool = False
    has_exact_costs: bool = False  # least squares, so well conditioned that updates need no refit


class Clauses(Struct):
    """The constraints. Literal 2u + IN is true if unit u is in, and 2u + OUT if it is out."""

    literal: Indices
    first_literal: Indices
    min_true: Indices  # by clause: the number of literals that must be true
    occurrences: Indices  # by literal: the clauses that contain its negation
    first_occurrence: Indices


class TieRule(Struct):
    """Losses within absolute + relative * loss + sqrt_relative * sqrt(loss) are tied."""

    absolute: float
    relative: float
    sqrt_relative: float
    is_term: Flags
    unit_start: Indices  # as in TreeColumns


class IncumbentState(Struct):
    """By size: the incumbent and the cutoff bound, at or above which a model is discarded."""

    loss: Vector
    status: Statuses
    cutoff: Vector
    ties: TieRule
    is_approximate: bool = False  # treat Wald costs as exact; the bounds are then heuristic
    resolves_ties: bool = True  # also search for tied models that win the tie-break
    # A new incumbent lowers its size's cutoff to cutoff_factor * loss + cutoff_margin.
    cutoff_factor: float = 1.0
    cutoff_margin: float = 0.0


class NodeQueue(Struct):
    """The open nodes, in LIFO order."""

    status: Statuses
    lower_bound: Matrix  # by size: no model of the node has a lower loss
    root_bound: Vector  # by size: the dual bound of the node at depth 0 of the stack


class SolutionBuffer(Struct):
    """Models with their losses, or with lower bounds where a fit failed (`is_exact` is False)."""

    status: Statuses
    size: Indices
    loss: Vector
    is_exact: Flags
    enumerates: bool  # record every model below its cutoff bound


class NodeStack(Struct):
    """The nodes on the path being explored, by depth. Free columns come before fixed ones."""

    frame: Annotated[Any, ArrayType(FRAME, 1)]
    status: Statuses
    cutoff_slack: Matrix  # by size: the Wald cost at which the dual bound reaches the cutoff
    column: IndexMatrix
    coef: Matrix
    cov: Matrices
    variance: Matrix  # the diagonal of cov
    fit_variance: Matrix  # the diagonal of cov at the last fit
    sequence: IndexMatrix  # the fixed columns, then the free ones in the order of the children
    child_index: IndexMatrix  # by column: the child that drops it
    child: Annotated[Any, ArrayType(CHILD, 2)]
    # The state of `perspective`. `dual` and `child_cost` are by the number of columns dropped.
    diagonal: Matrix
    dual: Matrices
    child_cost: Matrices
    has_dual: FlagMatrix  # by size


class FitRequest(Struct):
    """The inputs and outputs of one submodel fit."""

    task: Annotated[Any, ArrayType(FIT_TASK, 0)]
    model: Status
    column: Indices  # the indices of the model's linearly independent columns
    coef: Vector
    inverse: Matrix  # lower triangular T, where T'T is the coefficients' covariance


class TreeWorkspace(Struct):
    """Temporary arrays. Only the caches `swept` and `last_coef` persist between nodes."""

    buffer: Vector  # for the routines of `dense`
    matrix_buffers: Matrices
    trail: Indices
    # `fitting`
    basis: Matrix
    projection: Vector
    norms: Vector
    last_coef: Vector  # by column: its coefficient in the last fit that included it
    order: Indices
    # `expansion`
    units: Indices
    first_column: Indices
    width: Indices
    min_dropped: Indices
    dropped: Indices
    unit_cost: Vector
    priority: Vector
    column_cost: Vector
    # `lookahead`
    lookahead_cost: Vector
    # `descent`
    pair_cost: Vector
    retained: Indices
    # `perspective`
    score: Vector
    cov_dual: Vector
    target: Vector
    cov_target: Vector
    weights: Vector
    reciprocal: Vector
    rank: Ranks
    keys: Ranks
    by_rank: Indices
    # `forward_branching`
    scales: Vector
    gains: Vector
    coordinates: Matrix
    # `forward_bound`
    swept: Matrices
    swept_out: Indices


class TreeState(Struct):
    progress: Annotated[Any, ArrayType(PROGRESS, 0)]
    design: TreeColumns
    clauses: Clauses
    branching_bias: Vector  # by unit: added to its Wald cost for ordering the children only
    incumbents: IncumbentState
    queue: NodeQueue
    solutions: SolutionBuffer
    stack: NodeStack
    workspace: TreeWorkspace
    request: FitRequest
    fit: Routine  # serves `request`, unless is_least_squares
