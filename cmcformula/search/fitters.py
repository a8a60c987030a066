"""Per-worker submodel fitters, used by the tree and by the primal heuristics."""

import time
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.linalg import solve_triangular

from cmcformula.kernels.routine import Routine
from cmcformula.kernels.structs import allocate_record
from cmcformula.numerics.linalg import Floats, Ints, compute_r_factor, find_independent_columns
from cmcformula.search.layout import TreeLayout
from cmcformula.search.objective import LeastSquaresObjective, NestedObjective, SmoothObjective
from cmcformula.search.smooth import newton, products
from cmcformula.search.smooth.columns import allocate_view
from cmcformula.search.smooth.point import EVALUATE, REQUEST, EvaluationPoint
from cmcformula.search.smooth.state import NEWTON_STATE, NewtonSolver
from cmcformula.search.tree.state import FIT_TASK, IN, OUT, STATUS, FitRequest

# The maximum relative error in the loss at which a fit in Python terminates.
_STOPPING_ERROR = 1e-7


@dataclass(frozen=True)
class SubmodelFit:
    """A model's loss in the objective's units, and its coefficients on the tree's columns."""

    loss: float
    converged: bool
    size: int
    columns: Ints
    coef: Floats


@dataclass(frozen=True)
class QuadraticModel:
    """The quadratic approximation of the loss at a fit, over all columns.

    `hessian_rows` has the rows of the fitted columns. `hessian` is the full matrix, or empty if
    there are too many columns.
    """

    hessian_rows: Floats
    diagonal: Floats
    negative_gradient: Floats
    hessian: Floats


class TreeFitter:
    """Calling `routine` fits the model in `request`, by default with `objective.fit`.

    That gives no covariance, so children are ordered by unit importance.
    """

    def __init__(self, layout: TreeLayout) -> None:
        self.layout, design = layout, layout.design
        capacity = min(len(design.unit), design.n_rows) + 1
        self.request = FitRequest(
            allocate_record(FIT_TASK),
            np.zeros(len(design.unit_start) - 1, STATUS),
            np.zeros(capacity, np.int64),
            np.zeros(capacity),
            np.empty((capacity, capacity)),
        )
        self.routine = Routine(self._evaluate_request, self.request)

    def _evaluate_request(self, request: FitRequest) -> None:
        task, k = request.task, request.task["count"]
        task["lower_bound"], task["base"], task["shrink"], task["kappa"] = -np.inf, 0.0, 1.0, np.inf
        assert isinstance(self.layout.objective, NestedObjective)
        if self.layout.objective.is_monotone or task["loss_cutoff"] > -np.inf:
            _fit_in_python(self.layout, request)
        request.inverse[:k, :k], request.coef[:k] = np.eye(k), 0.0
        if task["needs_bounds"] and self.layout.objective.is_monotone:
            request.coef[:k] = self._importances[request.column[:k]]

    @cached_property
    def _importances(self) -> Floats:
        design, units = self.layout.design, len(self.request.model)
        models = np.vstack([np.full(units, IN), np.where(np.eye(units), OUT, IN)])
        full, *others = (self.layout.fit_in_python(model)[0] for model in models.astype(STATUS))
        with np.errstate(invalid="ignore"):
            increases = np.nan_to_num(np.subtract(others, full) / self.layout.scale, posinf=1e30)
        per_column = np.maximum(increases, 0) / np.maximum(np.diff(design.unit_start), 1)
        return np.sqrt(per_column[design.unit])

    def find_columns(self, model: Ints) -> Ints:
        """Return the independent tree columns of `model`, which need not be admissible."""
        design = self.layout.design
        included = np.flatnonzero(model[design.unit[design.n_leading :]] == IN) + design.n_leading
        columns = np.concatenate([np.arange(design.n_leading), included])
        if not design.has_aliasing:
            return columns
        return columns[find_independent_columns(design.factor[columns].T, design.norm[columns])]

    def fit_model(self, model: Ints, start: SubmodelFit | None = None) -> SubmodelFit:
        """Fit `model` to convergence, optionally warm-started from the fit of any other model."""
        request, task, columns = self.request, self.request.task, self.find_columns(model)
        k = task["count"] = task["n_fixed"] = len(columns)
        request.model[:], request.column[:k] = np.where(model == IN, IN, OUT), columns
        task["has_warm_start"], task["needs_bounds"] = start is not None, False
        task["work_units"], task["loss_cutoff"], task["prune_cutoff"] = 0, np.inf, np.inf
        if start is not None:
            by_column = np.zeros(len(self.layout.design.unit))
            by_column[start.columns] = start.coef
            request.coef[:k] = by_column[columns]
        self.routine()
        loss = float(task["loss"] * self.layout.scale)
        size = (k - self.layout.design.n_leading) // self.layout.stride
        return SubmodelFit(loss, not task["has_failed"], size, columns, request.coef[:k].copy())

    @property
    def typical_work(self) -> float:
        """The work units of a fit of the same size as the last, inside the tree."""
        return float(self.request.task["work_units"])

    def build_quadratic(self, fitted: SubmodelFit) -> QuadraticModel | None:
        """Return the quadratic approximation at `fitted`, or None without derivatives."""
        return None


def _fit_in_python(layout: TreeLayout, request: FitRequest) -> None:
    objective, task, start_time = layout.objective, request.task, time.perf_counter()
    assert isinstance(objective, NestedObjective)
    loss, converged = layout.fit_in_python(request.model)
    task["loss"], task["has_failed"] = loss / layout.scale, not converged
    if converged and objective.is_monotone:
        error = _STOPPING_ERROR * (1 + abs(task["loss"])) if loss < np.inf else 0.0
        task["lower_bound"] = max(task["lower_bound"], task["loss"] - error)
    task["work_units"] += 1e9 * (time.perf_counter() - start_time)


class LeastSquaresFitter(TreeFitter):
    """Used only by the heuristics, since the tree kernels solve least squares directly."""

    def _evaluate_request(self, request: FitRequest) -> None:
        k, factor = request.task["count"], self.layout.design.factor
        triangle = compute_r_factor([factor[request.column[:k]].T, factor[-1]])
        request.coef[:k] = solve_triangular(triangle[:k, :k], triangle[:k, k], check_finite=False)
        request.task["loss"], request.task["has_failed"] = (triangle[k:, k] ** 2).sum(), False

    @property
    def typical_work(self) -> float:
        return 0.3 * float(self.request.task["count"]) ** 2 * self.layout.design.factor.shape[1]

    def build_quadratic(self, fitted: SubmodelFit) -> QuadraticModel:
        factor = self.layout.design.factor
        x, x_fitted = factor[:-1], factor[fitted.columns]
        gram, negative_gradient = self.layout.design.gram, x @ (factor[-1] - fitted.coef @ x_fitted)
        products = gram[fitted.columns] if len(gram) else x_fitted @ x.T
        return QuadraticModel(products, np.einsum("ji,ji->j", x, x), negative_gradient, gram)


class SmoothFitter(TreeFitter):
    def __init__(self, layout: TreeLayout) -> None:
        super().__init__(layout)
        objective, request, capacity = layout.objective, self.request, len(self.request.coef)
        assert isinstance(objective, SmoothObjective) and layout.storage is not None
        self.x_view = allocate_view(layout.storage, capacity // layout.stride + 1)
        square = capacity, capacity
        self._point = EvaluationPoint(
            allocate_record(REQUEST), request.column, request.coef, np.empty(capacity),
            np.zeros(square), np.empty(capacity), np.empty(square),
        )  # fmt: skip
        self.likelihood = objective.build_routine(self.x_view, self._point)
        fallback = Routine(partial(_fit_in_python, layout), request)
        state = NewtonSolver(
            request, self._point, self.likelihood, fallback,
            self.x_view, objective.n_extra, objective.stride, np.empty(capacity, np.int64),
            allocate_record(NEWTON_STATE), objective.start, objective.rounding_error,
            objective.barrier_gap, objective.defers_hessian, np.empty(square),
            *np.empty((4, capacity)),
        )  # fmt: skip
        self.routine = Routine(newton.fit_submodel, state)

    @property
    def typical_work(self) -> float:
        """The work units of a warm-started fit: about three likelihood evaluations."""
        return 3 * float(self.routine.state.fit_state["max_request_work"]) + 2e4

    def compute_predictor(self, fitted: SubmodelFit) -> Floats:
        """Return the linear predictor X @ coef. Requires stride == 1 and n_extra == 0."""
        out = np.zeros(self.x_view.columns.n_rows)
        products.select_columns(self.x_view, fitted.columns)
        products.add_predictor(self.x_view, fitted.coef, out)
        return out

    def build_quadratic(self, fitted: SubmodelFit) -> QuadraticModel | None:
        point, evaluation, stride = self._point, self._point.request, self.layout.stride
        p, k = len(self.layout.design.unit), len(fitted.columns)
        hessian = np.zeros((p, p) if p < len(point.coef) else (0, 0))
        quadratic = QuadraticModel(np.zeros((k, p)), np.zeros(p), np.zeros(p), hessian)
        others = np.setdiff1d(np.arange(p), fitted.columns)
        capacity = (len(point.coef) - k) // stride * stride
        if not (capacity and np.isfinite(fitted.loss)):
            return None
        for start in range(0, max(len(others), 1), capacity):
            columns = np.concatenate([fitted.columns, others[start : start + capacity]])
            count = evaluation["count"] = len(columns)
            point.column[:count], point.coef[:count], point.coef[:k] = columns, 0.0, fitted.coef
            evaluation["operation"], evaluation["barrier"] = EVALUATE, 0.0
            evaluation["separation_tol"] = 0.0
            evaluation["has_new_columns"] = evaluation["needs_hessian"] = True
            self.likelihood()
            if not np.isfinite(evaluation["loss"]):
                return None
            quadratic.hessian_rows[:, columns] = point.hessian[:k, :count]
            quadratic.diagonal[columns] = point.hessian.diagonal()[:count]
            quadratic.negative_gradient[columns] = -point.gradient[:count]
            if len(hessian):
                hessian[np.ix_(columns, columns)] = point.hessian[:count, :count]
        return quadratic


def make_fitter(layout: TreeLayout) -> TreeFitter:
    if isinstance(layout.objective, LeastSquaresObjective):
        return LeastSquaresFitter(layout)
    return (SmoothFitter if isinstance(layout.objective, SmoothObjective) else TreeFitter)(layout)
