"""Fits nearly aliased columns through orthonormal linear combinations of them.

Their Hessian would otherwise be too ill-conditioned. If X = Z T' for the selected columns Z, then
Z's coefficients are T' times those of X, and likewise each row of `request.inverse`.
"""

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.structs import Vector
from cmcformula.search.smooth.products import select_columns
from cmcformula.search.smooth.state import NewtonSolver


@kernel
def whiten_columns(newton: NewtonSolver) -> None:
    """If the design is ill-conditioned, transform the columns and coefficients from Z to X."""
    view, stride, request = newton.x_view, newton.stride, newton.request
    if not view.columns.is_ill_conditioned:
        return
    count = (request.task["count"] - newton.n_extra) // stride
    for a in range(count):
        newton.columns[a] = (request.column[newton.n_extra + a * stride] - newton.n_extra) // stride
    view.counts["is_whitened"] = True
    select_columns(view, newton.columns[:count])
    transform, coef = view.whitening, request.coef[newton.n_extra :]
    for i in range(count * stride - 1, -1, -1):
        a = i // stride
        for j in range(a + 1, count):
            coef[i] -= transform[j, a] * coef[i + (j - a) * stride]
        coef[i] /= transform[a, a]


@kernel
def _apply_whitening(newton: NewtonSolver, values: Vector) -> None:
    transform, stride = newton.x_view.whitening, newton.stride
    for i in range(len(values)):
        a, value = i // stride, 0.0
        for j in range(i, len(values), stride):
            value += transform[j // stride, a] * values[j]
        values[i] = value


@kernel
def unwhiten_fit(newton: NewtonSolver) -> None:
    request, k = newton.request, newton.request.task["count"]
    if newton.x_view.counts["is_whitened"]:
        newton.x_view.counts["is_whitened"] = False
        _apply_whitening(newton, request.coef[newton.n_extra : k])
        for j in range(newton.n_extra, k):
            _apply_whitening(newton, request.inverse[j, newton.n_extra : j + 1])
