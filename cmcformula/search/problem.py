"""The search problem, with the derived data that are computed once and cached."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cmcformula.numerics.linalg import Ints
from cmcformula.search.fitters import SubmodelFit, TreeFitter, make_fitter
from cmcformula.search.layout import TreeLayout, build_layout
from cmcformula.search.objective import (
    FitterFactory,
    LeastSquaresObjective,
    Objective,
    ProfiledObjective,
    Relaxation,
    SmoothObjective,
)
from cmcformula.search.preprocessing.basis import RecodedBasis, recode_design
from cmcformula.search.preprocessing.presolve import exclude_dominated_models
from cmcformula.search.smooth.columns import ColumnStorage, store_columns
from cmcformula.search.tree.state import IN, STATUS, TieRule
from cmcformula.space.rules import Rules


@dataclass(frozen=True, eq=False)
class SearchProblem:
    """An objective and the admissible models. `columns` lists the objective's columns by unit.

    Callers' sizes exceed the search's by `offset`, the number of absorbed parameters.
    """

    objective: Objective
    columns: Sequence[Sequence[int]]
    rules: Rules
    offset: int = 0
    _layouts: dict[Objective, TreeLayout] = field(default_factory=dict, init=False)
    _refits: dict[tuple[bytes, Relaxation], float | None] = field(default_factory=dict, init=False)
    _full_fits: dict[Objective, tuple[SubmodelFit, float]] = field(default_factory=dict, init=False)

    @cached_property
    def _basis(self) -> RecodedBasis:
        return self._build_basis(self.objective)

    def _build_basis(self, objective: Objective) -> RecodedBasis:
        factor, has_intercept = objective.factor, objective.has_intercept
        return recode_design(factor, self.columns, has_intercept, self.rules, objective.n_rows)

    @property
    def is_wide(self) -> bool:
        """Whether there are enough columns to fit the data perfectly."""
        return len(self._basis.source) >= self.objective.n_rows

    def get_layout(self, objective: Objective) -> TreeLayout:
        """Return the cached layout of the objective, or of one of its relaxations."""
        if objective not in self._layouts:
            shares_factor = objective.factor is self.objective.factor
            basis = self._basis if shares_factor else self._build_basis(objective)
            layout = build_layout(objective, self.columns, self.rules, basis)
            if isinstance(objective, SmoothObjective):
                layout = replace(layout, storage=self._get_storage(objective, basis))
            self._layouts[objective] = layout
        return self._layouts[objective]

    def _get_storage(self, objective: SmoothObjective, basis: RecodedBasis) -> ColumnStorage | None:
        for other, layout in self._layouts.items() if basis is self._basis else ():
            if isinstance(other, SmoothObjective) and other.x is objective.x:
                return layout.storage
        return store_columns(basis, objective.x)

    def make_fitter(self, objective: Objective) -> TreeFitter:
        return make_fitter(self.get_layout(objective))

    @cached_property
    def relaxations(self) -> Sequence[Relaxation]:
        """The relaxations to search, last first; the objective itself unless it is profiled."""
        objective = self.objective
        if isinstance(objective, ProfiledObjective):
            return objective.build_relaxations(self.make_fitter)
        if isinstance(objective, SmoothObjective):
            objective = objective.rescale_loss(self._get_full_fit(objective)[0].loss)
        return [Relaxation(objective)]

    @property
    def is_relaxed(self) -> bool:
        """Whether the tree's losses are only bounds, so that candidates need `refit_model`."""
        return isinstance(self.objective, ProfiledObjective)

    @property
    def nearest_objective(self) -> Objective:
        """The objective of the relaxation nearest to the full model's nuisance parameters."""
        return self.relaxations[-1].objective

    @property
    def layout(self) -> TreeLayout:
        return self.get_layout(self.nearest_objective)

    def _get_full_fit(self, objective: Objective) -> tuple[SubmodelFit, float]:
        """Return the full model's fit, and the typical work units of such a fit."""
        if objective not in self._full_fits:
            fitter = self.make_fitter(objective)
            fitted = fitter.fit_model(np.full(self.rules.n_units, IN, STATUS))
            self._full_fits[objective] = fitted, fitter.typical_work
        return self._full_fits[objective]

    @cached_property
    def full_loss(self) -> float:
        if self.is_relaxed:
            model = np.full(self.rules.n_units, IN, STATUS)
            return self.refit_model(model, self.relaxations[-1], self.make_fitter)[0]
        return self._get_full_fit(self.nearest_objective)[0].loss

    @property
    def fit_work(self) -> float:
        """The work units of a large model's fit inside the tree."""
        return self._get_full_fit(self.nearest_objective)[1]

    @property
    def loss_unit(self) -> float:
        """The approximate loss difference that equals 1 on the -2 loglik scale."""
        if isinstance(self.objective, LeastSquaresObjective):
            return max(self.full_loss / self.objective.n_rows, 1e-6 * self.layout.scale)
        return self.objective.scale if self.is_relaxed else self.layout.scale

    @cached_property
    def size_count(self) -> int:
        """One more than the largest admissible size."""
        max_size = self._get_full_fit(self.nearest_objective)[0].size
        return 1 + min(max_size, max_size if self.rules.max_size is None else self.rules.max_size)

    @cached_property
    def ties(self) -> TieRule:
        """The tie rule, in the objective's units."""
        layout = self.get_layout(self.objective) if self.is_relaxed else self.layout
        ties, scale = layout.ties, layout.scale
        absolute, sqrt_relative = ties.absolute * scale, ties.sqrt_relative * scale**0.5
        return replace(ties, absolute=absolute, sqrt_relative=sqrt_relative)

    @cached_property
    def presolved_rules(self) -> Rules:
        """Rules that admit the best model of each size, but may exclude models tied with it."""
        if self._basis.max_vif < np.inf or self.is_wide:
            return self.rules
        return exclude_dominated_models(self.objective, self.columns, self.rules)

    def refit_model(
        self, model: Ints, relaxation: Relaxation, fitters: FitterFactory
    ) -> tuple[float, bool]:
        """Return the exact loss of `model`, and whether its fit converged."""
        if not isinstance(self.objective, ProfiledObjective):
            return self.layout.fit_in_python(model)
        # The loss can have several local minima, so the cache key includes the starting relaxation.
        if (key := (model.tobytes(), relaxation)) not in self._refits:
            self._refits[key] = self.objective.compute_profiled_loss(model, relaxation, fitters)
        if (loss := self._refits[key]) is None:
            return self.get_layout(self.objective).fit_in_python(model)
        return loss, True
