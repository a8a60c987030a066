"""The deviance of a GLM with level effects, as an objective for the search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cmcformula.kernels.routine import Routine
from cmcformula.kernels.structs import allocate_aligned
from cmcformula.likelihoods.glm.absorption import kernel
from cmcformula.likelihoods.glm.absorption.fitter import (
    AbsorbedNewtonSolver,
    find_level_recession_signs,
    fit_absorbed,
)
from cmcformula.likelihoods.glm.absorption.levels import LevelRows
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.glm.fitting.problem import GlmEstimate
from cmcformula.likelihoods.glm.objective import GlmObjective, GlmRows
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.objective import NestedObjective
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.point import EvaluationPoint

# Replaces zeros, relative to the column's norm, to force dense storage: the kernel cannot centre a
# sparse column.
_ZERO_SUBSTITUTE = 1e-40


def build_absorbed_objective(
    x: Floats, obs: LevelRows, family: Family, factor: Floats
) -> NestedObjective:
    """Build the objective from the within-level `factor` of `x`, omitting infinite effects."""
    is_finite = find_level_recession_signs(obs, family)[obs.level] == 0
    active = np.flatnonzero((obs.weights > 0) & is_finite)
    if not len(active):
        return NestedObjective(factor, False, obs.n, _get_zero_deviance)
    active = active[np.argsort(obs.level[active], kind="stable")]
    present, level = np.unique(obs.level[active], return_inverse=True)
    sorted_rows = replace(obs.take(active), level=level, n_levels=len(present))
    x = sorted_rows.demean_columns(x.T[:, active].T, sorted_rows.weights)
    np.copyto(x, _ZERO_SUBSTITUTE * np.linalg.norm(factor, axis=0), where=x == 0)
    base = _SortedRows(x, False, sorted_rows, factor, True).build_objective(family)
    base = replace(base, n_rows=obs.n, defers_hessian=False)
    return _AbsorbedObjective(**vars(base), has_limits=len(active) < obs.n)


def _get_zero_deviance(columns: Sequence[int]) -> tuple[float, bool]:
    return 0.0, True


@dataclass(frozen=True, eq=False)
class _SortedRows(GlmRows):
    obs: LevelRows

    @cached_property
    def merged(self) -> tuple[Floats, Observations, Ints | None]:
        return self.x, self.obs, None

    def fit_matrix(self, x: Floats, family: Family) -> GlmEstimate:
        return fit_absorbed(x, self.obs, family)


@dataclass(frozen=True, eq=False, kw_only=True)
class _AbsorbedObjective(GlmObjective):
    rows: _SortedRows
    has_limits: bool

    @cached_property
    def _starting_effects(self) -> Floats:
        return AbsorbedNewtonSolver(self.x[:, :0], self.rows.obs, self.family).compute_start()

    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        obs, start = self.rows.obs, self._starting_effects
        level_start = np.searchsorted(obs.level, np.arange(obs.n_levels + 1))
        levels = kernel.LevelEffectState(level_start, start, *np.tile(start, (7, 1)))
        dense = allocate_aligned(*view.columns.dense.shape)
        dense[:] = 0
        centred = replace(view, columns=replace(view.columns, dense=dense))
        state = super().build_routine(view, point).state
        absorbed = kernel.AbsorbedKernelState(state, levels, centred, self.has_limits)
        return Routine(kernel.evaluate_request, absorbed)
