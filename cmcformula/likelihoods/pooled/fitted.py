"""A model that is fitted to each imputation of a design and pooled."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cmcformula.errors import CmcWarning
from cmcformula.formula import Design
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.fitted import Components, FitStatistics, Fitted
from cmcformula.likelihoods.glm.results.fit_warnings import FIRTH_REMEDY
from cmcformula.likelihoods.pooled.estimate import PooledEstimate, bind_imputations
from cmcformula.likelihoods.pooled.extensions import PooledExtensions
from cmcformula.likelihoods.pooled.inference import PooledInference
from cmcformula.likelihoods.pooled.results import PooledDiagnostics, PooledFormatter
from cmcformula.numerics.averaging import average_arrays

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


class PooledFitted(PooledExtensions):
    """Pools the results of `fit` on ``design.imputations``. `matrix` is the mean of theirs."""

    components = Components(PooledInference, PooledDiagnostics, PooledFormatter)

    def __init__(
        self, likelihood: Likelihood, design: Design, fit: Callable[..., Fitted], **options: Any
    ) -> None:
        pairs = zip(bind_imputations(likelihood, design), design.imputations, strict=True)
        models = tuple(fit(*pair, **options) for pair in pairs)
        first, estimates = models[0], [model.estimate for model in models]
        matrix = first.matrix._replace(values=average_arrays(m.matrix.values for m in models))
        estimate = PooledEstimate.from_estimates(estimates, first.layout.names)
        super().__init__(likelihood, design, matrix, estimate)
        self.imputations, self.formula_text, self._fit = models, first.formula_text, fit
        self.extensions = tuple(name for name in first.extensions if name in vars(PooledExtensions))

    @property
    def inference(self) -> PooledInference:
        return cast(PooledInference, super().inference)

    def refit_design(self, design: Design) -> PooledFitted:
        """Fit another formula to the same imputations, from the default start."""
        return PooledFitted(bind_design(self.likelihood, design), design, self._fit)

    @cached_property
    def statistics(self) -> FitStatistics:
        """The dispersion is the mean over the imputations, and theta the geometric mean."""
        rows = [model.statistics for model in self.imputations]
        thetas = [row.theta for row in rows if row.theta is not None]
        return rows[0]._replace(
            dispersion=float(np.mean([row.dispersion for row in rows])),
            theta=float(np.exp(np.log(thetas).mean())) if thetas else None,
        )

    @cached_property
    def null_deviance(self) -> float:
        return float(np.mean([model.null_deviance for model in self.imputations]))

    @cached_property
    def parameters(self) -> Parameters:
        prediction, inference = self.likelihood.make_prediction_model(), self.inference
        extras = prediction.pool_extras([model.parameters for model in self.imputations])
        if "df" in extras:  # for the intervals of lm's predictions
            extras = {**extras, "df": inference.test_df}
        root = inference.compute_covariance_root()
        return Parameters(self.layout.coefficients, self.estimate.coef, root, extras)

    @cached_property
    def warnings(self) -> tuple[CmcWarning, ...]:
        """The first warning of each category, with its frequency unless all have the same text."""
        by_category: dict[type[CmcWarning], list[str]] = {}
        for warning in (each for model in self.imputations for each in model.warnings):
            text = str(warning).removesuffix(FIRTH_REMEDY)  # Firth's fit cannot be pooled
            by_category.setdefault(type(warning), []).append(text)
        total = len(self.imputations)
        return tuple(
            category(texts[0])
            if texts == texts[:1] * total
            else category(f"In {len(texts)} of {total} imputations, such as: {texts[0]}")
            for category, texts in by_category.items()
        )
