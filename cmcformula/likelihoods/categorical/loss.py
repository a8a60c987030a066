"""The loss of a categorical model, shared by the search and the final fit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cmcformula.kernels.routine import Routine
from cmcformula.likelihoods.categorical.rows import CategoryRows
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats
from cmcformula.search.objective import SmoothObjective
from cmcformula.search.smooth.columns import ColumnView
from cmcformula.search.smooth.point import EvaluationPoint


@dataclass(frozen=True, eq=False)
class CategoricalLoss(ABC):
    """-2 loglik / `scale`, for rows with positive weight that are sorted by level.

    Each row has several *margins*, linear in the parameters, and its loss decreases in each. The
    negative gradient is that of half the loss in the margins. Per-margin arrays have shape
    (margins, rows).

    There are `n_extra` leading parameters, then `stride` per column. They are relative to the
    null model's estimates, so that zero is always a valid starting point.
    """

    obs: CategoryRows
    scale: float
    link: str
    intercept: bool

    @property
    def n_extra(self) -> int:
        return 0

    @property
    def stride(self) -> int:
        return 1

    @cached_property
    def weight(self) -> Floats:
        return self.obs.weights / self.scale

    def _allocate_kernel_fields(self, view: ColumnView, point: EvaluationPoint) -> list[Any]:
        """Return the fields of `CategoricalKernelState` that precede `shift`."""
        level_start = np.searchsorted(self.obs.y, np.arange(len(self.obs.levels) + 1))
        size, row_buffers = len(point.coef) // self.stride + 1, np.zeros((3, len(self.weight)))
        buffers = np.zeros(size, np.int64), row_buffers, np.zeros(size), np.zeros((size, size))
        return [point, view, self.n_extra, self.stride, level_start, *buffers]

    @property
    @abstractmethod
    def has_margin(self) -> Mask:
        """The mask of the valid entries of a per-margin array."""

    @abstractmethod
    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        """Build the kernel routine, whose state is a `CategoricalKernelState`."""

    @abstractmethod
    def build_margin_jacobian(self, x: Floats, rows: slice) -> Floats:
        """Return the Jacobian of the margins, of shape (margins, rows, parameters)."""

    @abstractmethod
    def compute_hessian_roots(self, state: Any, margins: Floats, rows: slice) -> Floats:
        """Return vectors whose outer products sum to the Hessian contribution of `rows`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CategoricalObjective(SmoothObjective):
    loss: CategoricalLoss

    def build_routine(self, view: ColumnView, point: EvaluationPoint) -> Routine:
        return self.loss.build_routine(view, point)
