"""Fits on subsets of the columns of one design."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.likelihoods.estimate import compute_covariance_root
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss


class SubmodelFitter:
    """Fits models on subsets of the columns of `x`, which excludes the intercept.

    A subclass, named by `SelectionLoss.fitter_class`, can reuse work from the full model.
    `get_full_estimate`, if given, returns the full model's estimate in another coding.
    """

    def __init__(
        self,
        selection_loss: SelectionLoss,
        x: Floats,
        intercept: bool,
        get_full_estimate: Callable[[], Any] | None = None,
    ) -> None:
        self.selection_loss, self.likelihood = selection_loss, selection_loss.likelihood
        self.solver, self.intercept = selection_loss.solver, intercept
        self.x = self.solver.project_rounded_copies(x, intercept)
        self.factor = self.solver.factor(self.x, intercept)
        self._get_full_estimate = get_full_estimate

    def build_matrix(self, columns: Sequence[int]) -> Floats:
        """Build the matrix of the intercept, if any, and these `columns` of `x`."""
        matrix = np.ones((len(self.x), self.intercept + len(columns)), order="F")
        for index, column in enumerate(columns, self.intercept):
            matrix[:, index] = self.x[:, column]
        return matrix

    def list_imputations(self, held_out: Mask | None = None) -> list[SubmodelFitter]:
        """Return a fitter for each imputation of the rows, or this one if none is imputed.

        If rows are imputed again, the `held_out` rows are excluded from the imputation models.
        """
        return [self]

    def get_column_indices(self, columns: Sequence[int]) -> list[int]:
        """Return the indices of a submodel's matrix columns in the full model's matrix."""
        return [*range(self.intercept), *(self.intercept + column for column in columns)]

    def fit(self, columns: Sequence[int], loss: float | None = None) -> Any:
        """Fit a submodel. Given the `loss` that the search found, a subclass may use a faster
        method, and the estimate's per-row arrays are then invalid."""
        return self.solver.fit(self.build_matrix(columns))

    def compute_loss(self, columns: Sequence[int]) -> tuple[float, bool]:
        """Return a submodel's loss, and whether its fit converged."""
        estimate = self.fit(columns)
        return self.selection_loss.compute_loss(estimate), estimate.converged

    def compute_covariance_root(self, columns: Sequence[int], estimate: Any) -> Floats:
        """Compute L such that L L' is the covariance of the estimable coefficients."""
        covariance = self.likelihood.covariance(self.build_matrix(columns), estimate)
        return compute_covariance_root(covariance)

    def compute_extras(self, columns: Sequence[int], estimate: Any) -> Mapping[str, Any]:
        """Compute a submodel's `Parameters.extras`."""
        return self.likelihood.compute_extras(self.build_matrix(columns), estimate)

    def fit_batch(self, models: Mask, sizes: Codes, coding: Floats) -> tuple[Mask, Floats, Floats]:
        """Fit those `models` (a column mask for each) that are faster to fit in one batch.

        Return the mask of the fitted ones, their coefficients times `coding`, and their covariance
        roots; other models have zeros. This requires predictions linear in the coefficients.
        """
        coef = np.zeros((len(models), len(coding)))
        return np.zeros(len(models), dtype=bool), coef, np.zeros((*coef.shape, 0))

    def get_full_estimate(self) -> Any:
        """Return the full model's estimate. Only its coding-invariant values are valid."""
        return self._get_full_estimate() if self._get_full_estimate else self._full_estimate

    @cached_property
    def _full_estimate(self) -> Any:
        return self.fit(range(self.x.shape[1]))

    def may_need_warnings(self, rank: int, get_scale: Callable[[], LossScale]) -> bool:
        """Return False if the full model is known to have no warnings, which skips its fit."""
        return True

    def compute_fold_sort_key(self) -> Floats | None:
        """Return a coding-invariant value for each row, by which rows are assigned to folds."""
        return None

    def compute_wald_distance(self, columns: Sequence[int], loss: float) -> float:
        """Compute (b - B)' V^-1 (b - B) at dispersion 1, for the full model's finite B and V."""
        full, estimate = self._full_estimate, self.fit(columns, loss)
        if np.isnan(full.coef).any():
            feature = "the Wald region with aliased columns"
            raise_unsupported(self.likelihood, feature, "use the default region")
        full_matrix = self.build_matrix(range(self.x.shape[1]))
        coding = np.eye(full_matrix.shape[1])[:, self.get_column_indices(columns)]
        shift = self.build_recoding(coding) @ np.nan_to_num(estimate.coef) - full.coef
        return float(shift @ np.linalg.solve(self.likelihood.covariance(full_matrix, full), shift))

    def build_recoding(self, coding: Floats) -> Floats:
        """Build the map from the coefficients of ``matrix @ coding`` to those of ``matrix``."""
        (rows, row_keys), (columns, column_keys) = map(self._index_coefficients, coding.shape)
        padded = np.pad(coding, (0, 1))
        padded[-1, -1] = 1
        recoding = padded[np.ix_(rows, columns)] * (row_keys[:, None] == column_keys)
        if self.intercept and 0 not in rows:
            # Thresholds replace the intercept, so they absorb a column's constant, negated.
            recoding -= np.outer(np.less(rows, 0), padded[0, columns])
        return recoding

    def _index_coefficients(self, width: int) -> tuple[list[int], NDArray[np.str_]]:
        """Return each coefficient's column (-1 if none), and its response level or label."""
        layout = self.likelihood.coefficients([""] * width, self.intercept)
        keys = [c.label if c.column is None else str(c.y_level) for c in layout]
        return [-1 if c.column is None else c.column for c in layout], np.array(keys, str)
