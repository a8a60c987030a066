"""The solver for a GLM in which every model has an effect for each level of one factor."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy.linalg import block_diag

from cmcformula.errors import CmcError
from cmcformula.formula import BlockMatrix, Design
from cmcformula.likelihoods.glm.absorption.fitter import AbsorbedEstimate, fit_absorbed
from cmcformula.likelihoods.glm.absorption.levels import LevelRows
from cmcformula.likelihoods.glm.families.observations import Observations
from cmcformula.likelihoods.interfaces.solver import Solver
from cmcformula.likelihoods.rounded_copies import project_rounded_copies
from cmcformula.numerics.linalg import Floats
from cmcformula.numerics.outliers import compute_max_scaled_range
from cmcformula.space import ModelSizes, ModelSpace
from cmcformula.space.offset_sizes import OffsetSizes

if TYPE_CHECKING:
    from cmcformula.likelihoods.glm.likelihood import GLM

# The minimum level count of an absorbed factor. Below it, explicit dummy columns are cheap.
MIN_ABSORBED_LEVELS = 40
# A column with a larger `compute_max_scaled_range` needs the outlier handling of `fit_glm`.
_MAX_SCALED_RANGE = 1e5


def choose_solver(glm: GLM, design: Design, keep: Sequence[str]) -> Solver:
    """Return a solver that absorbs the factor of `keep` with the most levels, if one qualifies."""
    family, level_counts = glm.family, {}
    has_no_boundary = not np.isfinite(family.eta_range).any()
    for name in keep if family.is_least_squares or (family.is_convex and has_no_boundary) else ():
        with suppress(CmcError):  # build_space accepts other names, and reports unknown ones
            label = design.terms[design.find_term(name)].label
            if groups := design.get_dummy_levels(label):
                level_counts[label] = len(groups.levels)
    if max(level_counts.values(), default=0) >= MIN_ABSORBED_LEVELS:
        term = max(level_counts, key=level_counts.__getitem__)
        x = design.build_blocks(without=term).values
        if level_counts[term] + x.shape[1] < glm.obs.n and (
            family.is_least_squares or compute_max_scaled_range(x) <= _MAX_SCALED_RANGE
        ):
            return AbsorbingSolver.from_design(glm, design, term)
    return Solver(glm)


@dataclass(frozen=True)
class AbsorbingSolver(Solver):
    """Eliminates the effects of the factor `term`, so that `x` omits its dummy columns.

    The deviance must be convex, and the linear predictor must have no domain boundary.
    """

    likelihood: GLM
    term: str

    @classmethod
    def from_design(cls, glm: GLM, design: Design, term: str) -> Self:
        """Create the solver for a `glm` that is bound to `design`."""
        groups = design.get_dummy_levels(term)
        assert groups is not None
        values = {field.name: getattr(glm.obs, field.name) for field in fields(Observations)}
        rows = LevelRows(**values, level=groups.codes, n_levels=len(groups.levels))
        return cls(replace(glm, obs=rows), term)

    @property
    def obs(self) -> LevelRows:
        assert isinstance(self.likelihood.obs, LevelRows)
        return self.likelihood.obs

    def build_blocks(self, design: Design) -> BlockMatrix:
        return design.build_blocks(without=self.term)

    def project_rounded_copies(self, x: Floats, intercept: bool) -> Floats:
        if not self.likelihood.aliases_rounded_copies:
            return x
        return project_rounded_copies(x, self.obs.weights > 0, self.obs.level)

    def factor(self, x: Floats, intercept: bool) -> Floats:
        obs = self.obs
        within = obs.factorize(x, obs.weights, obs.y - obs.offset).factor
        return block_diag(np.sqrt(obs.weights.sum()), within) if intercept else within

    def fit(self, x: Floats) -> AbsorbedEstimate:
        return fit_absorbed(x, self.obs, self.likelihood.family)

    def compute_sizes(self, space: ModelSpace, factor: Floats) -> tuple[ModelSizes, int, int]:
        obs, sizes = self.obs, super().compute_sizes(space, factor)[0]
        offset = int(np.count_nonzero(obs.sum_by_level(obs.weights))) - space.intercept
        return OffsetSizes(sizes, space.names.index(self.term), offset), obs.n_levels - 1, offset

    def expand_columns(self, x: Floats, space: ModelSpace) -> tuple[Floats, ModelSpace]:
        width, unit = self.obs.n_levels - 1, space.names.index(self.term)
        start = max((c + 1 for block in space.columns[: unit + 1] for c in block), default=0)
        columns = [tuple(c + width * (c >= start) for c in block) for block in space.columns]
        columns[unit] += tuple(range(start, start + width))
        dummies = np.arange(1, width + 1)[:, None] == self.obs.level
        x = np.vstack([x.T[:start], dummies, x.T[start:]]).T
        return x, replace(space, columns=tuple(columns))


class AbsorbedMatrix:
    """A `ModelMatrix` whose `values` are built on first use.

    `is_dummy` marks the factor's columns, `x` has the others, and `estimate` is the fit to `x`.
    """

    def __init__(self, solver: AbsorbingSolver, design: Design) -> None:
        self.solver, self._design, self.term_index = solver, design, design.find_term(solver.term)
        self.names, self.assign = design.spec.fixed.names, design.spec.fixed.assign
        self.is_dummy = self.assign == self.term_index
        x = design.build_matrix(without=solver.term).values
        self.x = solver.project_rounded_copies(x, design.intercept)
        self.estimate = solver.fit(self.x)

    @cached_property
    def values(self) -> Floats:
        x = self._design.build_matrix().values
        return self.solver.likelihood.project_rounded_copies(x, self._design.intercept)

    def demean_columns(self) -> Floats:
        """Subtract the weighted level means from the estimable columns of `x`."""
        estimate = self.estimate
        x = self.x[:, ~np.isnan(estimate.coef)]
        return self.solver.obs.demean_columns(x, estimate.working_weights, estimate.means)
