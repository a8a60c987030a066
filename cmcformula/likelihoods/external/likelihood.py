"""A statsmodels class as a `Likelihood`: only its estimates and their covariance are used."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.inference.covariance import Sandwich
from cmcformula.likelihoods.estimate import Estimate, compute_covariance_root
from cmcformula.likelihoods.external.call import ExternalRows, StatsmodelsCall
from cmcformula.likelihoods.external.results import ExternalFitted
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.likelihoods.interfaces.fold_scorer import FoldScorer
from cmcformula.likelihoods.interfaces.outcomes import Outcome
from cmcformula.likelihoods.interfaces.prediction_model import PredictionModel
from cmcformula.likelihoods.interfaces.scale import LossScale
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.messages import describe_model, raise_unsupported
from cmcformula.likelihoods.wald.selection_loss import WaldLoss
from cmcformula.numerics.linalg import Floats, compute_r_factor, find_independent_columns
from cmcformula.report.formatting.wording import Wording


@dataclass(frozen=True, kw_only=True)
class ExternalEstimate(Estimate):
    """`cov` is the covariance that statsmodels reports. `model_cov` is proportional to the
    model-based one. `test_df` is None for z tests."""

    cov: Floats
    model_cov: Floats
    test_df: float | None = None

    @property
    def sandwich(self) -> Sandwich:
        bread = compute_covariance_root(self.model_cov)
        if not (np.isfinite(bread).all() and np.linalg.slogdet(bread).sign):
            return Sandwich(np.eye(len(bread)), np.full_like(bread, np.nan))
        return Sandwich(bread, np.linalg.solve(bread, compute_covariance_root(self.cov)).T)


@dataclass(frozen=True)
class ExternalEstimator(Likelihood[ExternalRows, ExternalEstimate]):
    """`mean_family` has the link of predictions, if it is known. If `has_deviance`, it also gives
    the deviance, except that a quantile regression's is twice its check loss."""

    call: StatsmodelsCall
    mean_family: Family | None
    has_deviance: bool

    @property
    def name(self) -> str:
        return f"statsmodels {self.call.model_class.__name__}"

    @cached_property
    def wording(self) -> Wording:
        call, glm = self.call, self.mean_family and GLM(self.mean_family)
        options = {**call.model_options, **call.fit_options}
        details = [str(self.mean_family)] if "family" in options and self.mean_family else []
        details += [type(options[key]).__name__ for key in ("cov_struct", "M") if key in options]
        keys = ("loglike_method", "q", "scale", "cov_type")
        details += [f"{key} = {options[key]}" for key in keys if options.get(key) is not None]
        label = f"{call.model_class.__name__}({', '.join(details)})"
        ratio = glm.wording.ratio if glm else ""
        return Wording(model=f"statsmodels' {label}", family=label, ratio=ratio)

    def rows(self, design: Design) -> ExternalRows:
        call, y, weights = self.call, design.response, design.weights
        if "weights" in design.arguments and not call.weights_name:
            raise_unsupported(self, "weights=")
        if design.offset_labels and not call.takes_offset:
            raise_unsupported(self, "an offset")
        if y.ndim == 2 and call.weights_name:
            trials = y.sum(axis=1)
            y, weights = y[:, 0] / np.where(trials > 0, trials, 1), weights * trials
        else:
            y = super().rows(design).y
        indices, groups = self._find_row_indices(design), call.arrays.get("groups")
        if groups is not None:
            groups = pd.factorize(groups[indices], sort=True)[0] if call.is_resamplable else None
        return ExternalRows(y, weights, design.offset, indices, call.is_resamplable, groups=groups)

    def _find_row_indices(self, design: Design) -> Any:
        call, response = self.call, design.response.reshape(len(design.response), -1)
        indices = call.response.index.get_indexer(design.positions)
        expected = call.response.to_numpy()[indices]
        is_original = (indices >= 0).all() and np.allclose(response, expected, 1e-6, 0)
        if call.arrays and not is_original:
            raise CmcError(
                f"{describe_model(self)} has {', '.join(call.arrays)} only for the rows and "
                "response of the original result; fit other data in statsmodels"
            )
        return indices

    def fit(self, x: Floats, start: Floats | None = None) -> ExternalEstimate:
        if start is not None:
            raise_unsupported(self, "start")
        obs, cache, digest = self.obs, self.call.cache, hashlib.sha256()
        for values in (x, obs.y, obs.weights, obs.offset, obs.indices, *obs.cluster_codes):
            digest.update(values.tobytes())
        estimate = cache.get(key := digest.digest()) or self._fit_columns(x)
        cache.clear()
        cache[key] = estimate
        return estimate

    def _fit_columns(self, x: Floats) -> ExternalEstimate:
        is_estimable = find_independent_columns(compute_r_factor([x], self.obs.weights))
        coef, names = (
            np.full(x.shape[1], np.nan),
            [f"column {j}" for j in np.flatnonzero(is_estimable)],
        )
        if not names:
            empty, deviance = np.zeros((0, 0)), self.compute_deviance(x, coef)
            return ExternalEstimate(
                coef=coef, loglik=np.nan, deviance=deviance, cov=empty, model_cov=empty
            )
        exog = pd.DataFrame(x[:, is_estimable], columns=names)
        results, converged = self.call.fit_results(self.obs, pd.Series(self.obs.y), exog)
        # Some classes have further parameters, such as a dispersion.
        indices = results.params.index.get_indexer_for(names)
        coef[is_estimable], block = np.asarray(results.params)[indices], np.ix_(indices, indices)
        model_cov = getattr(results, "cov_naive", results.normalized_cov_params)
        test_df = getattr(results, "df_resid_inference", results.df_resid)
        return ExternalEstimate(
            coef=coef,
            loglik=np.nan,
            deviance=self.compute_deviance(x, coef),
            converged=converged,
            cov=np.asarray(results.cov_params())[block],
            model_cov=np.asarray(model_cov)[block],
            test_df=round(test_df) if results.use_t else None,
        )

    def covariance(self, x: Floats, estimate: ExternalEstimate) -> Floats:
        return estimate.cov

    @np.errstate(all="ignore")
    def compute_deviance(self, x: Floats, coef: Floats) -> float:
        obs, family = self.obs, self.mean_family
        eta = x @ np.nan_to_num(coef) + obs.offset
        if (quantile := self.call.fit_options.get("q")) is not None:
            return float(2 * (obs.y - eta) @ (quantile - (obs.y < eta)))
        if not (family and self.has_deviance):
            return np.nan
        weights = obs.weights * self.get_frequencies()
        return float(weights @ family.compute_unit_deviance(obs.y, family.link.linkinv(eta)))

    def get_frequencies(self) -> Any:
        frequencies = self.call.model_arrays.get("freq_weights")
        return 1.0 if frequencies is None else frequencies[self.obs.indices]

    def make_selection_loss(self, design: Design | None, keep: Sequence[str]) -> SelectionLoss:
        return ExternalLoss(self)

    def make_fold_scorer(self) -> FoldScorer:
        return _ExternalFoldScorer(self)

    def make_prediction_model(self) -> PredictionModel:
        if self.mean_family is None:
            return PredictionModel(self.name)
        return replace(GLM(self.mean_family).make_prediction_model(), name=self.name)

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> ExternalFitted:
        return ExternalFitted(self, design, matrix, estimate)


class _ExternalFoldScorer(FoldScorer[ExternalEstimator]):
    can_be_unbounded = False

    @property
    def outcome(self) -> Outcome:
        likelihood = self.likelihood
        if likelihood.mean_family is None:
            return super().outcome
        obs = likelihood.mean_family.build_observations(likelihood.obs, None, "the response")
        return GLM(likelihood.mean_family, obs=obs).make_fold_scorer().outcome

    def compute_deviance(self, x: Floats, estimate: Any) -> float:
        if np.isnan(estimate.deviance):
            raise_unsupported(self.likelihood, "cross-validation", "it has no deviance")
        return self.likelihood.compute_deviance(x, estimate.coef)


class _DeviancelessScale(LossScale):
    """Saves refitting the ML set for statistics that are undefined."""

    def compute_loglik(self, loss: Floats) -> Floats:
        return np.full_like(loss, np.nan)

    compute_deviance = compute_loglik


class ExternalLoss(WaldLoss):
    """The Wald loss with the covariance that statsmodels reports, against chi-squared cutoffs."""

    _singular_remedy = "There may be too few groups for the formula; drop terms, or keep= some"

    @property
    def wording(self) -> Wording:
        sentence = (
            "Models were compared by the Wald statistic of the coefficients that they drop from "
            "the full model, under the covariance that statsmodels reports for it."
        )
        return replace(
            self.likelihood.wording,
            best="the least Wald statistic",
            best_models="Models of least Wald statistic",
            statistic="Wald statistic",
            statistic_heading="Wald",
            statistic_axis="Wald statistic of the dropped terms",
            sentences=(sentence,),
        )

    def build_scale(
        self, full_loss: float, rank: int, get_full_estimate: Callable[[], Any]
    ) -> LossScale:
        if not self.likelihood.has_deviance:
            return _DeviancelessScale(0.0)
        return super().build_scale(full_loss, rank, get_full_estimate)

    def estimate_full_model(
        self, fitter: SubmodelFitter, columns: Sequence[int], n_tested: int
    ) -> tuple[Floats, Sandwich]:
        estimate = fitter.fit(columns)
        if not np.isfinite(estimate.coef).all():
            raise CmcError(
                f"the full model has no finite estimate as {describe_model(self.likelihood)}"
            )
        return estimate.coef, estimate.sandwich
