"""One selection over all the imputations, by Wald statistics under the total covariance."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.formula import ImputedDesign
from cmcformula.inference.covariance import Sandwich
from cmcformula.inference.pooling import RubinPool, pool_sandwiches
from cmcformula.likelihoods.cases import Cases
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.mixed.rows import MixedRows
from cmcformula.likelihoods.pooled.estimate import PooledEstimate, bind_imputations
from cmcformula.likelihoods.pooled.scale import PooledScale, choose_multiplier
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.sandwich import find_tested_coefficients
from cmcformula.likelihoods.wald.selection_loss import (
    WaldLoss,
    choose_selection_loss,
    validate_full_estimate,
)
from cmcformula.numerics.linalg import Floats, compute_r_factor, find_independent_columns
from cmcformula.report.formatting.wording import Wording

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


def _replace_slopes(loss: SelectionLoss, slopes: Floats) -> SelectionLoss:
    """Return `loss` with new values of any random slopes."""
    if not isinstance(obs := loss.likelihood.obs, MixedRows):
        return loss
    likelihood = replace(loss.likelihood, obs=replace(obs, slopes=slopes))
    return replace(loss, likelihood=likelihood, solver=replace(loss.solver, likelihood=likelihood))


class _PooledSubmodelFitter(SubmodelFitter):
    """Fits each imputation and pools. `x` is the mean of their matrices, and gives only ranks."""

    selection_loss: PooledLoss

    def list_imputations(self, held_out: Mask | None = None) -> list[SubmodelFitter]:
        return self._fitters if held_out is None else self._build_fitters(held_out)

    @cached_property
    def _fitters(self) -> list[SubmodelFitter]:
        return self._build_fitters(None)

    def _build_fitters(self, held_out: Mask | None) -> list[SubmodelFitter]:
        pairs = self.selection_loss.build_imputations(held_out)
        return [loss.fitter_class(loss, x, self.intercept) for x, loss in pairs]

    def fit(self, columns: Sequence[int], loss: float | None = None) -> PooledEstimate:
        """Start each fit at the first imputation's estimate, if the maximum is unique."""
        first, *others = self._fitters
        x = first.build_matrix(columns)
        estimate = first.solver.fit(x)
        is_regular = estimate.converged and not estimate.unbounded
        start = estimate.coef if is_regular and self.likelihood.has_one_maximum else None
        estimates = [estimate]
        for fitter in others:
            matrix = fitter.build_matrix(columns)
            is_same = fitter.likelihood is first.likelihood and np.array_equal(matrix, x)
            estimates.append(estimate if is_same else fitter.likelihood.fit(matrix, start))
        return PooledEstimate.from_estimates(estimates)

    def may_need_warnings(self, rank: int, get_scale: Callable[[], LossScale]) -> bool:
        rank = min(int(find_independent_columns(f.factor[:, :-1]).sum()) for f in self._fitters)
        return self._fitters[0].may_need_warnings(rank, get_scale)

    def compute_covariance_root(self, columns: Sequence[int], estimate: PooledEstimate) -> Floats:
        pairs = zip(self._fitters, estimate.imputations, strict=True)
        roots = [fitter.compute_covariance_root(columns, each) for fitter, each in pairs]
        coefs = [each.coef[~np.isnan(each.coef)] for each in estimate.imputations]
        return RubinPool.from_estimates(coefs, roots).compute_total_root()

    def compute_extras(self, columns: Sequence[int], estimate: PooledEstimate) -> Mapping[str, Any]:
        layout = self.likelihood.coefficients(
            [""] * (self.intercept + len(columns)), self.intercept
        )
        parameters = [
            Parameters(layout, each.coef, None, fitter.compute_extras(columns, each))
            for fitter, each in zip(self._fitters, estimate.imputations, strict=True)
        ]
        if not any(each.extras for each in parameters):
            return {}
        return self.likelihood.make_prediction_model().pool_extras(parameters)


@dataclass(frozen=True, kw_only=True, eq=False)
class PooledLoss(WaldLoss):
    """`losses` has the ordinary loss of each imputation, and `blocks` its matrix on all the rows
    of `design`. `rows` indexes those rows, and is None for the original sample."""

    fitter_class = _PooledSubmodelFitter
    _singular_remedy = "Use fewer terms, or name some in keep="

    design: ImputedDesign
    losses: tuple[SelectionLoss, ...]
    blocks: tuple[Floats, ...]
    rows: Codes | None = None

    @classmethod
    def from_design(cls, likelihood: Likelihood, design: ImputedDesign) -> PooledLoss:
        losses = tuple(map(choose_selection_loss, bind_imputations(likelihood, design)))
        blocks = tuple(each.build_blocks().values for each in design.imputations)
        return cls(likelihood, design=design, losses=losses, blocks=blocks)

    def take_rows(self, indices: NDArray[Any], weights: Floats | None = None) -> Self:
        distinct = {id(loss.likelihood): loss for loss in self.losses}
        taken = {key: loss.take_rows(indices, weights) for key, loss in distinct.items()}
        losses = tuple(taken[id(loss.likelihood)] for loss in self.losses)
        rows = np.arange(len(self.blocks[0])) if self.rows is None else self.rows
        return replace(super().take_rows(indices, weights), losses=losses, rows=rows[indices])

    def build_imputations(self, held_out: Mask | None) -> Iterable[tuple[Floats, SelectionLoss]]:
        """Return each imputation's matrix and loss on `rows`, imputing again if that is possible.

        Rows that are `held_out` then have the mean of their imputations. Scoring single draws
        would add their variance to every model with an incomplete predictor.
        """
        design, rows = self.design, slice(None) if self.rows is None else self.rows
        if design.imputer is None or (self.rows is None and held_out is None):
            return zip((np.asfortranarray(x[rows]) for x in self.blocks), cycle(self.losses))
        counts = Cases(self.likelihood).counts
        frames = design.imputer.impute_rows(design.positions[rows], counts, held_out)
        matrices, slopes = zip(*map(design.encode_rows, frames), strict=True)
        for arrays in (matrices, slopes) if held_out is not None else ():
            mean = np.mean([array[held_out] for array in arrays], axis=0)
            for array in arrays:
                array[held_out] = mean
        losses = map(_replace_slopes, cycle(self.losses), slopes, strict=False)
        return zip(matrices, losses, strict=True)

    @property
    def penalty_nobs(self) -> float:
        return self.losses[0].penalty_nobs

    @property
    def wording(self) -> Wording:
        base, imputer = self.losses[0].wording, self.design.imputer
        pooling = (
            f"Estimates were pooled over {len(self.losses)} imputations of the missing values by "
            "Rubin's rules, with Barnard and Rubin's degrees of freedom. One selection was made "
            "for all the imputations, by the Wald statistic of the coefficients that a model drops "
            "from the full model, under the total (within- plus between-imputation) covariance."
        )
        return replace(
            base,
            best="the least pooled Wald statistic",
            best_models="Models of least pooled Wald statistic",
            statistic="pooled Wald statistic",
            statistic_heading="Wald",
            statistic_axis="Pooled Wald statistic of the dropped terms",
            sentences=(*base.sentences, *([imputer.description] if imputer else []), pooling),
        )

    def estimate_full_model(
        self, fitter: SubmodelFitter, columns: Sequence[int], n_tested: int
    ) -> tuple[Floats, Sandwich]:
        results = [
            self._estimate_imputation(f, columns, n_tested) for f in fitter.list_imputations()
        ]
        coefs, sandwiches = zip(*results, strict=True)
        width = fitter.intercept + len(columns)
        tested = find_tested_coefficients(self.likelihood, width, fitter.intercept, n_tested)
        pool = RubinPool.from_estimates(
            [coef[tested] for coef in coefs], [sandwich.root[tested] for sandwich in sandwiches]
        )
        multiplier = choose_multiplier(pool.estimate_wald_inflation(), len(tested), self._region_df)
        vars(self)["_multiplier"] = multiplier  # for `build_scale`, which is called later
        return np.mean(coefs, axis=0), pool_sandwiches(coefs, sandwiches, tested)

    def _estimate_imputation(
        self, fitter: SubmodelFitter, columns: Sequence[int], n_tested: int
    ) -> tuple[Floats, Sandwich]:
        loss = fitter.selection_loss.bind_constraints(self._kept_columns, self._region_df)
        factor = fitter.factor[:, fitter.get_column_indices(columns)]
        if not find_independent_columns(factor).all():
            raise CmcError(
                "the full model has aliased columns in some imputations that are not aliased in "
                "the others, as when only imputed rows fill a cell; merge sparse levels or drop "
                "the interaction"
            )
        if isinstance(loss, WaldLoss):
            return loss.estimate_full_model(fitter, columns, n_tested)
        if factor.shape[1] >= (row_count := self.likelihood.obs.n):
            raise CmcError(
                "selection with imputations uses the full model's Wald tests, but it has as many "
                f"columns as its {row_count} rows; use a smaller formula"
            )
        estimate = fitter.solver.fit(x := fitter.build_matrix(columns))
        validate_full_estimate(
            fitter.likelihood, x, estimate, n_tested, "selection with imputations"
        )
        root = fitter.compute_covariance_root(columns, estimate)
        # The meat carries the units of the response, which `Sandwich.compute_whitener` reports.
        norm = np.linalg.norm(root[-1]) * abs(compute_r_factor([factor])[-1, -1]) if n_tested else 1
        return estimate.coef, Sandwich(root / norm, norm * np.eye(root.shape[1]))

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: Callable[[], Any]
    ) -> LossScale:
        loss = self.losses[0].bind_constraints(self._kept_columns, self._region_df)
        build = loss.build_scale if isinstance(loss, WaldLoss) else super().build_scale
        base = build(full_loss, rank, get_full_estimate)
        return PooledScale(base, len(self.losses), vars(self)["_multiplier"])
