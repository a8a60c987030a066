"""The state and the design matrix products that the ordinal and multinomial kernels share.

Each function adds its work units to the request. X is the matrix of the selected columns.
"""

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.dense import add_multiple, copy, fill, scale, transpose
from cmcformula.kernels.structs import Indices, Matrix, Struct, Vector
from cmcformula.search.smooth import products
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.point import EvaluationPoint

# A finite substitute for an infinite margin, small enough that its square does not overflow.
INFINITE_MARGIN = 1e100


class CategoricalKernelState(Struct):
    """`point` has `n_extra` parameters, then one per column for each of `stride` predictors."""

    point: EvaluationPoint
    x_view: ColumnView
    n_extra: int
    stride: int
    level_start: Indices  # level k has rows level_start[k] to level_start[k + 1] - 1
    selected_columns: Indices
    row_buffers: Matrix
    vector: Vector
    square: Matrix
    shift: Matrix  # added to each margin
    negative_gradient: Matrix  # by margin


@kernel
def get_level_rows(state: CategoricalKernelState, k: int) -> slice:
    return slice(state.level_start[k], state.level_start[k + 1])


@kernel
def _get_parameter_slice(state: CategoricalKernelState, k: int) -> slice:
    return slice(state.n_extra + k, state.point.request["count"], state.stride)


@kernel
def select_columns(state: CategoricalKernelState) -> None:
    parameters = state.point.column[_get_parameter_slice(state, 0)]
    for j in range(len(parameters)):
        state.selected_columns[j] = (parameters[j] - state.n_extra) // state.stride
    products.select_columns(state.x_view, state.selected_columns[: len(parameters)])


@kernel
def add_predictor(state: CategoricalKernelState, coef: Vector, k: int, out: Vector) -> None:
    """Add linear predictor k at the parameters `coef` to `out`."""
    copy(coef[_get_parameter_slice(state, k)], state.vector[: state.x_view.counts["selected"]])
    state.point.request["work_units"] += products.add_predictor(state.x_view, state.vector, out)


@kernel
def write_gradient(state: CategoricalKernelState, slopes: Vector, k: int, out: Vector) -> None:
    """Write X' `slopes` to the entries of `out` for the parameters of predictor k."""
    view = state.x_view
    state.point.request["work_units"] += products.multiply_transpose(view, slopes, state.vector)
    copy(state.vector[: view.counts["selected"]], out[_get_parameter_slice(state, k)])


@kernel
def write_hessian_block(state: CategoricalKernelState, weights: Vector, k: int, m: int) -> None:
    """Write X' diag(`weights`) X to both of the Hessian's blocks for predictors k and m."""
    point, width = state.point, state.x_view.counts["selected"]
    rows, columns = _get_parameter_slice(state, k), _get_parameter_slice(state, m)
    point.request["work_units"] += products.compute_gram(state.x_view, weights, state.square)
    transpose(state.square, width, width, point.hessian[rows, columns])
    transpose(state.square, width, width, point.hessian[columns, rows])


@kernel
def compute_covariances(state: CategoricalKernelState, k: int, m: int, out: Vector) -> None:
    """Write each row's covariance of predictors k and m to `out`."""
    block = state.point.covariance[_get_parameter_slice(state, k), _get_parameter_slice(state, m)]
    for j in range(len(block)):  # `add_quadratic` requires a symmetric matrix
        scale(block[j], 0.5, state.square[j, : len(block)])
        add_multiple(block[:, j], 0.5, state.square[j, : len(block)])
    fill(out, 0.0)
    state.point.request["work_units"] += products.add_quadratic(state.x_view, state.square, out)
