"""One selection problem on arrays: its search, its ML set and the fits of its models."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cmcformula.criteria import Criterion, MLSet, ProblemDimensions
from cmcformula.errors import CmcError
from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.quadratic import LossQuadratic, approximate_loss
from cmcformula.likelihoods.wald.selection_loss import WaldLoss, choose_selection_loss
from cmcformula.numerics.linalg import Floats, compute_r_factor, find_independent_columns
from cmcformula.search import LeastSquaresObjective, NestedObjective, Search, SearchProblem
from cmcformula.selection.options import SearchOptions
from cmcformula.space import ModelCounts, ModelSpace, count_models, find_min_size

type Units = NDArray[np.bool_] | Sequence[int]


class MLSearch:
    """Finds the ML set of the design's column blocks `x`. It emits no warnings.

    The loss must support `criteria`. `full` optionally returns a cached estimate of the full model.
    `counts` optionally gives the model counts of `space`, assuming that no column is aliased.
    """

    def __init__(
        self,
        x: Floats,
        selection_loss: SelectionLoss,
        space: ModelSpace,
        criteria: Sequence[Criterion] = (),
        *,
        full: Callable[[], Estimate] | None = None,
        counts: ModelCounts | None = None,
    ) -> None:
        for criterion in criteria:
            criterion.validate_loss(selection_loss)
        self.x, self.selection_loss, self.space, self.criteria = x, selection_loss, space, criteria
        self.likelihood, self.obs = selection_loss.likelihood, selection_loss.likelihood.obs
        fitter = selection_loss.fitter_class(selection_loss, x, space.intercept, full)
        self.submodel_fitter, self.timed_out = fitter, False
        self.sizes, n_omitted, self._offset = fitter.solver.compute_sizes(space, fitter.factor)
        self._width, n = x.shape[1] + n_omitted, self.obs.n
        self.rules, self._is_aliased = space.rules, self.sizes.full_size < self._width
        if self.rules.max_size is None and self.is_saturated:
            self.rules = replace(self.rules, max_size=int(n / math.log(n)) if n > 1 else 0)
        self._counts = counts if self.rules is space.rules and not self._is_aliased else None
        self._statistics: dict[bytes, tuple[float, float]] = {}

    def take_rows(
        self,
        indices: NDArray[Any],
        weights: Floats | None = None,
        criteria: Sequence[Criterion] = (),
    ) -> Self:
        """Return the problem on the rows at `indices`, which may repeat, without the search state.

        `weights` and `criteria`, if given, replace the prior weights and this problem's criteria.
        """
        x = np.asfortranarray(self.x[indices])
        loss = self.selection_loss.take_rows(indices, weights)
        # Repeated rows inflate the residual degrees of freedom, so pass on a default max_size.
        space = replace(self.space, rules=self.rules)
        counts = None if self._is_aliased else self.counts
        return type(self)(x, loss, space, criteria or self.criteria, counts=counts)

    def expand_columns(self) -> MLSearch:
        """Return the same problem with a column for every coefficient, including any that the
        solver omits from `x`."""
        x, space = self.selection_loss.solver.expand_columns(self.x, self.space)
        return self if x is self.x else MLSearch(x, choose_selection_loss(self.likelihood), space)

    @cached_property
    def counts(self) -> ModelCounts:
        counts = self._counts or count_models(self.rules, self.sizes)
        if not counts.total:
            raise self._build_infeasible_error()
        return counts

    def _build_infeasible_error(self) -> CmcError:
        default = " (the default when the full model leaves no residual degrees of freedom)"
        return CmcError(
            f"no model is admissible, because max_size={self.rules.max_size}"
            f"{default * (self.rules is not self.space.rules)} contradicts these constraints: "
            f"{'; '.join(self.space.descriptions)}. Raise max_size or keep fewer terms; a size "
            "counts columns, so a factor adds one less than its number of levels"
        )

    @cached_property
    def _min_size(self) -> int:
        return find_min_size(self.rules, self.sizes, self.counts)

    @cached_property
    def _constrained_loss(self) -> SelectionLoss:
        n_droppable, space = self.sizes.full_size - self._min_size, self.space
        df = self.selection_loss.count_region_df(n_droppable, space.intercept)
        kept_columns = space.get_columns(space.find_forced_units())
        return self.selection_loss.bind_constraints(kept_columns, df)

    @cached_property
    def problem(self) -> SearchProblem:
        objective = self._constrained_loss.build_objective(self.submodel_fitter)
        # The counts may be upper bounds, but no model has a size >= len(by_size).
        rules = replace(self.rules, max_size=len(self.counts.by_size) - 1 - self._offset)
        return SearchProblem(objective, self.space.columns, rules, self._offset)

    @cached_property
    def search(self) -> Search:
        sizes = [size for size, count in enumerate(self.counts.by_size) if count]
        return Search(self.problem, sizes if self.counts.is_exact else None)

    @cached_property
    def is_saturated_by_columns(self) -> bool:
        """Whether there are at least n predictor columns and rank >= the count of distinct rows.

        Repeated rows lower the rank, but the full model still interpolates the distinct rows.
        """
        n, rank = self.obs.n, self.sizes.rank
        if self.x.shape[1] < n:
            return False
        return rank == n or rank >= len({row.tobytes() for row in self.x[self.obs.weights > 0]})

    @property
    def is_saturated(self) -> bool:
        """Whether the full model has no residual degrees of freedom, ignoring repeated rows."""
        return self.sizes.rank >= self.obs.n or self.is_saturated_by_columns

    @cached_property
    def dimensions(self) -> ProblemDimensions:
        loss, sizes, counts = self.selection_loss, self.sizes, self.counts
        scale = self._constrained_loss.build_scale(
            self.search.full_loss, sizes.rank, self.submodel_fitter.get_full_estimate
        )
        shape = loss.penalty_nobs, self._width, sizes.full_size, sizes.rank, self._min_size
        return ProblemDimensions(*shape, self.is_saturated, loss, scale, counts)

    def advance_search(self, options: SearchOptions, **goal_options: Any) -> None:
        """Start or resume the search. `goal_options` are passed to `Search.run`."""
        try:
            self.search.run(**asdict(options), **goal_options)
        finally:
            vars(self).pop("ml_set", None)
            if self.search.has_better_submodel:
                vars(self).pop("dimensions", None)
        self.timed_out = self.search.is_incomplete
        if self.ml_set.proven.all() and not np.isfinite(self.ml_set.loss).any():
            raise self._build_infeasible_error()

    @cached_property
    def ml_set(self) -> MLSet:
        return self.build_ml_set(self.search.loss, self.search.bound, self.search.proven)

    def build_ml_set(self, loss: Floats, bound: Floats, proven: NDArray[np.bool_]) -> MLSet:
        loss = self.clean_losses(loss, np.arange(len(loss)))
        lower_bound = np.clip(bound, self.dimensions.scale.full_loss, loss)
        bound = np.where(proven, loss, lower_bound if self.search.is_monotone else -np.inf)
        compute_distances = partial(self._compute_wald_distances, loss)
        return MLSet(self.dimensions, loss, bound, np.array(proven), compute_distances)

    def _compute_wald_distances(self, loss: Floats) -> Floats | None:
        if self.submodel_fitter.get_full_estimate().unbounded:
            return None
        distances, units = np.full(len(loss), np.inf), self.search.units
        for size in np.flatnonzero(np.isfinite(loss)).tolist():
            columns = self.space.get_columns(units[size])
            distances[size] = self.submodel_fitter.compute_wald_distance(columns, loss[size])
        return distances

    def clean_losses(self, loss: Floats, size: NDArray[Any]) -> Floats:
        """Remove rounding error: clip `loss` to `full_loss`, and use that at `full_size`."""
        full_loss = self.dimensions.scale.full_loss
        has_full_size = np.isfinite(loss) & (size == self.sizes.full_size)
        is_full = has_full_size & (not self.search.has_better_submodel)
        return np.where(is_full, full_loss, np.fmax(loss, full_loss))

    def approximate_loss(self, model: Fitted, size: int) -> LossQuadratic:
        """Approximate the loss near `model`, the fit of the best model of `size`."""
        columns, scale = self.space.get_columns(self.search.units[size]), self.dimensions.scale
        return approximate_loss(self._constrained_loss, self.submodel_fitter, scale, model, columns)

    def fit_units(self, units: Units, loss: float | None = None) -> Estimate:
        """Fit the model with `units`; see `SubmodelFitter.fit`."""
        return self.submodel_fitter.fit(self.space.get_columns(units), loss)

    def compute_loss(self, columns: Sequence[int], estimate: Estimate | None = None) -> float:
        """Compute the search's loss for `columns`, using their `estimate` if it is given."""
        objective, fitter = self.problem.objective, self.submodel_fitter
        if not isinstance(objective, LeastSquaresObjective):
            if isinstance(self.selection_loss, WaldLoss) and isinstance(objective, NestedObjective):
                return objective.fit(columns)[0]
            return self.selection_loss.compute_loss(estimate or fitter.fit(columns))
        x = objective.factor[:, fitter.get_column_indices(columns)]
        x = x[:, find_independent_columns(x)]
        residual = compute_r_factor([x, objective.factor[:, -1]])[x.shape[1] :, -1]
        return float(residual @ residual)

    def refit_units(self, units: NDArray[np.bool_], loss: float) -> Estimate:
        """Fit a model that the search found, and cache its deviance and log-likelihood."""
        estimate = self.fit_units(units, loss)
        self._statistics[units.tobytes()] = estimate.deviance, estimate.loglik
        return estimate

    def compute_statistics(self, units: NDArray[np.bool_], loss: Floats) -> tuple[Floats, Floats]:
        """Return deviances and log-likelihoods, refitting only if `loss` cannot determine them."""
        scale = self.dimensions.scale
        deviance, loglik = scale.compute_deviance(loss), scale.compute_loglik(loss)
        if deviance is not None and loglik is not None:
            return deviance, loglik
        for model, model_loss in zip(units, loss.tolist(), strict=True):
            if model.tobytes() not in self._statistics:
                self.refit_units(model, model_loss)
        fitted = np.reshape([self._statistics[model.tobytes()] for model in units], (-1, 2)).T
        return fitted[0] if deviance is None else deviance, fitted[1] if loglik is None else loglik
