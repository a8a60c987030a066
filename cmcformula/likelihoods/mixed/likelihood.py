"""The `Likelihood` of mixed models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cmcformula.arguments import validate_flag
from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.likelihoods.estimate import Estimate, compute_covariance_root
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.fold_scorer import GlmFoldScorer
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.likelihoods.interfaces.fold_scorer import FoldScorer
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import LossTraits, SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.likelihoods.mixed.bounds import GridObjective, has_grid
from cmcformula.likelihoods.mixed.fitting.laplace import LINKS, LaplaceFitter
from cmcformula.likelihoods.mixed.fitting.linear import LinearMixedFitter
from cmcformula.likelihoods.mixed.fitting.solution import MixedSolution
from cmcformula.likelihoods.mixed.prediction import MixedPrediction, format_mixed_name
from cmcformula.likelihoods.mixed.results.fitted import MixedFitted
from cmcformula.likelihoods.mixed.rows import MixedRows, check_groups
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, find_independent_columns
from cmcformula.report.formatting.wording import Wording
from cmcformula.search.objective import NestedObjective

type MixedFitter = LinearMixedFitter | LaplaceFitter


@dataclass(frozen=True, kw_only=True)
class MixedEstimate(Estimate):
    """The deviance is -2 loglik, or the REML criterion."""

    solution: MixedSolution


@dataclass(frozen=True)
class Mixed(Likelihood[MixedRows, MixedEstimate]):
    """A GLM with normal random effects, whose covariances are estimated separately per model."""

    takes = frozenset({"random"})
    aliases_rounded_copies = True

    family: Family
    reml: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        family = self.family
        if not (self.is_linear or family.link.name in LINKS.get(family.name, ())):
            raise CmcError(
                f"random effects are not supported for {family}. Use gaussian, poisson with a log "
                "link, or binomial with a logit, probit or cloglog link. For overdispersion, add "
                "(1 | id) with a level for each row; for other families, use cluster="
            )
        if validate_flag("reml", self.reml) and not self.is_linear:
            raise CmcError("reml is only for linear mixed models; others have only reml=False")

    def __str__(self) -> str:
        return str(self.family)

    @property
    def is_linear(self) -> bool:
        return self.family.is_least_squares

    @property
    def name(self) -> str:
        return format_mixed_name(self.family)

    @property
    def conditional_glm(self) -> GLM:
        """The GLM conditional on the random effects."""
        return GLM(self.family, obs=self.obs)

    @property
    def wording(self) -> Wording:
        model, fit = "a linear mixed model", "maximum likelihood"
        if not self.is_linear:
            family = f"{self.family.name} family, {self.family.link.name} link"
            model = f"a generalized linear mixed model ({family})"
            fit += " with Laplace's approximation"
        random = self.obs.description if self.obs else "the random effects"
        return Wording(
            model=model,
            family=f"{self.family} with random effects",
            function="lmer" if self.is_linear else "glmer",
            ratio=self.conditional_glm.wording.ratio,
            sentences=(
                f"Every model had {random}, and its own variance components, estimated by {fit}.",
            ),
        )

    def rows(self, design: Design) -> MixedRows:
        if not (random := design.random):
            raise CmcError(
                "the formula has no random term; add one, such as (1 | group), or use glm()"
            )
        obs = self.conditional_glm.rows(design)
        check_groups(obs, random, self.is_linear)
        return MixedRows.from_observations(obs, random)

    @property
    def extra_parameters(self) -> int:
        return sum(width * (width + 1) // 2 for width in self.obs.widths) + self.is_linear

    def make_fitter(self, x: Floats) -> MixedFitter:
        """Create a fitter for any subset of the columns of `x`."""
        obs = self.obs.drop_zero_weights()
        x = x if obs is self.obs else x[self.obs.weights > 0]
        if self.is_linear:
            return LinearMixedFitter(x, obs.y - obs.offset, obs.weights, obs.terms)
        saturated = float(self.family.compute_loglik(obs, 0.0))
        return LaplaceFitter(x, obs, self.family.link, saturated)

    def fit(self, x: Floats, start: Floats | None = None) -> MixedEstimate:
        if start is not None:
            raise_unsupported(self, "start", "the optimiser chooses several starting points")
        fitter = self.make_fitter(x)
        options = {"reml": self.reml} if self.is_linear else {}
        solution = fitter.fit_columns(fitter.independent_columns, **options)
        is_estimable = np.isin(np.arange(x.shape[1]), fitter.independent_columns)
        return _build_estimate(solution, is_estimable, self.is_separated(x))

    def is_separated(self, x: Floats) -> bool:
        """Test the conditional GLM, whose separation implies that of the mixed model."""
        return self.make_fold_scorer().can_be_unbounded and self.conditional_glm.fit(x).unbounded

    def covariance(self, x: Floats, estimate: MixedEstimate) -> Floats:
        return estimate.solution.cov

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        return _MixedLoss(self)

    def make_fold_scorer(self) -> FoldScorer:
        return _MixedFoldScorer(self)

    def compute_extras(self, x: Floats | None, estimate: MixedEstimate) -> Mapping[str, Any]:
        """Tabulate each term's effects by level, with a last row of zeros for unseen levels."""
        tables = []
        for component, codes in zip(estimate.solution.components, self.obs.codes.T, strict=True):
            tables.append(np.zeros((codes.max() + 2, len(component.covariance))))
            tables[-1][component.levels] = component.effects
        return {"effects": tables}

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> MixedFitted:
        return MixedFitted(self, design, matrix, estimate)

    def make_prediction_model(self) -> MixedPrediction:
        return MixedPrediction(self.name, self.family)


def _build_estimate(solution: MixedSolution, is_estimable: Mask, unbounded: bool) -> MixedEstimate:
    coef = np.full(len(is_estimable), np.nan)
    coef[is_estimable] = solution.coef
    return MixedEstimate(
        coef=coef,
        loglik=-solution.loss / 2,
        converged=solution.converged,
        unbounded=unbounded,
        solution=solution,
    )


class _MixedSubmodelFitter(SubmodelFitter):
    """Reuses one fitter, with its precomputed row summaries, for all submodels."""

    @cached_property
    def _fitter(self) -> MixedFitter:
        return self.likelihood.make_fitter(self.build_matrix(range(self.x.shape[1])))

    def fit(self, columns: Sequence[int], loss: float | None = None) -> MixedEstimate:
        indices = np.array(self.get_column_indices(columns), dtype=np.intp)
        is_estimable = find_independent_columns(self.factor[:, indices])
        solution = self._fitter.fit_columns(indices[is_estimable], warm_start=loss is not None)
        separated = (
            self.likelihood.make_fold_scorer().can_be_unbounded
            and self.get_full_estimate().unbounded
            and self.likelihood.is_separated(self.build_matrix(columns))
        )
        return _build_estimate(solution, is_estimable, separated)

    @cached_property
    def _full_estimate(self) -> MixedEstimate:
        return self.likelihood.fit(self.build_matrix(range(self.x.shape[1])))

    def compute_covariance_root(self, columns: Sequence[int], estimate: MixedEstimate) -> Floats:
        return compute_covariance_root(estimate.solution.cov)

    def compute_extras(self, columns: Sequence[int], estimate: MixedEstimate) -> Mapping[str, Any]:
        return self.likelihood.compute_extras(None, estimate)


class _MixedFoldScorer(GlmFoldScorer):
    """A `GlmFoldScorer` whose `outcome` predicts with all random effects set to zero."""

    # The marginal deviance is not a sum over rows.
    compute_held_out_deviance = FoldScorer.compute_held_out_deviance

    def compute_deviance(self, x: Floats, estimate: MixedEstimate) -> float:
        solution, obs = estimate.solution, self.likelihood.obs
        eta = x @ np.nan_to_num(estimate.coef) + obs.offset
        fitter = replace(self.likelihood, obs=replace(obs, offset=eta)).make_fitter(x[:, :0])
        covariances = [component.covariance for component in solution.components]
        return fitter.compute_loss_at(covariances, solution.sigma)


def _compute_submodel_loss(
    fitter: MixedFitter, factor: Floats, intercept: bool, columns: Sequence[int]
) -> tuple[float, bool]:
    indices = np.array([*range(intercept), *np.add(columns, intercept)], np.intp)
    if len(fitter.independent_columns) < factor.shape[1] - 1:
        indices = indices[find_independent_columns(factor[:, indices])]
    minimum = fitter.minimise_loss(indices)
    return minimum.value, minimum.converged


class _MixedLoss(SelectionLoss[Mixed]):
    fitter_class = _MixedSubmodelFitter

    @property
    def traits(self) -> LossTraits:
        return LossTraits(has_constant_variance=self.likelihood.is_linear)

    def build_objective(self, fitter: SubmodelFitter) -> NestedObjective:
        mixed, intercept = self.likelihood, fitter.intercept
        if mixed.reml:
            raise CmcError(
                "REML likelihoods cannot be compared between fixed terms; select by maximum "
                "likelihood, and then use sel.model.update(reml=True)"
            )
        model = mixed.make_fitter(fitter.build_matrix(range(fitter.x.shape[1])))
        factor, n = fitter.factor, mixed.obs.n
        loss = partial(_compute_submodel_loss, model, factor, intercept)
        if isinstance(model, LaplaceFitter):
            is_unimodal = model.is_unimodal(int(intercept))
            return NestedObjective(factor, intercept, n, loss, is_monotone=is_unimodal)
        if len(model.independent_columns) >= n:
            raise CmcError(
                f"the full model has as many coefficients as its {n} rows, so its variances cannot "
                "be estimated; selection among linear mixed models needs fewer candidates"
            )
        if has_grid(model):
            return GridObjective(factor, intercept, n, loss, model=model)
        return NestedObjective(factor, intercept, n, loss)

    def compute_residual_df(
        self, sizes: Floats, full_size: int, intercept: bool, scale: LossScale
    ) -> Floats | None:
        """Compute lme4's df.residual, which also subtracts the variance parameters."""
        df = np.maximum(self.likelihood.nobs - self.count_parameters(sizes, intercept), 1)
        return df if self.likelihood.is_linear else None
