"""The base class that scores predictions on the rows of a bound likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula import NewData
from cmcformula.likelihoods.binding import take_rows
from cmcformula.likelihoods.estimate import Estimate, Parameters
from cmcformula.likelihoods.interfaces.outcomes import Outcome
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.likelihoods.rows import Mask
from cmcformula.likelihoods.scoring.calibration import build_calibration_table
from cmcformula.numerics.linalg import Floats, Ints

type Scores = dict[str, float]


class Predictions(NamedTuple):
    """`eta` has a column for each linear predictor, without the offset. `values` are on the scale
    of the response. `has_intercept` is whether the model's columns span a constant."""

    eta: Floats
    values: Floats
    has_intercept: bool


@dataclass(frozen=True)
class Scorer:
    """Scores predictions for the rows of `likelihood`, whose weights are positive.

    The calibration slope needs only `Likelihood.fit`, so it is the one score of this base class.
    `times` are the horizons of absolute risks, and are empty for a class that has none.
    """

    likelihood: Any
    times: tuple[float, ...] = ()

    @property
    def outcome(self) -> Outcome:
        return self.likelihood.make_fold_scorer().outcome

    @property
    def quantity(self) -> str:
        """The name of a prediction in calibration plots; "" if calibration is not defined."""
        return self.outcome.quantity

    @property
    def is_ratio(self) -> bool:
        return self.outcome.is_ratio

    def bind_likelihood(self, likelihood: Likelihood) -> Self:
        return replace(self, likelihood=likelihood)

    def take_rows(self, rows: Mask) -> Self:
        return self if rows.all() else self.bind_likelihood(take_rows(self.likelihood, rows))

    def rescale_survey_weights(self) -> Self:
        """Scale sampling weights to sum to Kish's effective sample size, for interval widths."""
        obs = self.likelihood.obs
        weights = obs.weights * obs.weights.sum() / (obs.weights @ obs.weights)
        return self.bind_likelihood(replace(self.likelihood, obs=replace(obs, weights=weights)))

    def build_parameters(self, x: Floats, intercept: bool, estimate: Estimate) -> Parameters:
        """Build the parameters that `predict` needs, from the `estimate` on these rows."""
        return Parameters(self.likelihood.coefficients([""] * x.shape[1], intercept), estimate.coef)

    def find_predictable_rows(self, x: Floats, estimate: Estimate, training: Mask) -> Mask:
        """Return the rows whose predictions the `training` rows determine."""
        scorer = self.likelihood.make_fold_scorer()
        return scorer.find_predictable_rows(x, estimate, training, np.ones(len(x), bool))

    def validate_new_rows(self, parameters: Parameters, fitted: Likelihood | None) -> None:
        """Raise if `parameters` cannot score these rows. `fitted` is None for a saved model."""

    def predict(self, parameters: Parameters, x: Floats) -> Predictions:
        eta = [parameters.compute_linear_predictor(x, level) for level in self._get_y_levels()]
        has_intercept = self._find_constant(parameters, x) is not None
        return Predictions(np.column_stack(eta), self._predict_values(parameters, x), has_intercept)

    def adopt_average(
        self, predictions: Predictions, predict: Callable[..., Floats]
    ) -> Predictions:
        """Replace the predictions of averaged coefficients by averages on the response scale.

        `predict` computes those from the type and options of `Fit.predict`.
        """
        return predictions

    def compute_scores(self, predictions: Predictions, slope: float | None = None) -> Scores:
        """Compute c_index, slope and the squared-error score. A known `slope` saves its fit."""
        slope = self._compute_slope(predictions) if slope is None else slope
        accuracy = self._compute_accuracy(predictions)
        concordance = {"c_index": accuracy.pop("c_index")} if accuracy else {}
        return concordance | {"slope": slope} | accuracy

    def compute_mean_calibration(self, predictions: Predictions) -> Scores:
        """Compute the `observed` and `predicted` means, and the shift that makes them agree."""
        return {}

    def build_calibration_table(
        self, values: Floats, counts: Ints, bins: int, shrunken: Floats | None = None
    ) -> pd.DataFrame:
        """Tabulate the response, and any `shrunken` predictions, in quantile bins of `values`."""
        return build_calibration_table(self.outcome, values, counts, bins, shrunken)

    def shrink_parameters(
        self, parameters: Parameters, x: Floats, estimate: Estimate, factor: float
    ) -> Parameters:
        """Multiply the slopes by `factor`, and estimate everything else again on these rows."""
        constant, layout = self._find_constant(parameters, x), parameters.layout
        eta = [parameters.compute_linear_predictor(x, level) for level in self._get_y_levels()]
        has_intercept, coef = constant is not None, factor * parameters.coef
        null = self._fit_intercepts(factor * np.column_stack(eta), has_intercept)
        coef[[c.column is None for c in layout]] = 0
        null_layout = self.likelihood.coefficients([""] * has_intercept, has_intercept)
        for target, value in zip(null_layout, null.coef, strict=True):
            for index, c in enumerate(layout):
                if c.column is None or target.column is None:
                    coef[index] += value * (c == target)
                elif constant is not None and c.y_level == target.y_level:
                    coef[index] += value * constant[c.column]
        extras = self.likelihood.compute_extras(x, replace(null, coef=coef))
        return Parameters(layout, coef, None, extras)

    def _get_y_levels(self) -> tuple[str | None, ...]:
        return (None,)

    def _predict_values(self, parameters: Parameters, x: Floats) -> Floats:
        rows = NewData(x, self.likelihood.obs.offset, pd.RangeIndex(len(x)))
        return self.outcome.predict(parameters, rows)

    def _compute_accuracy(self, predictions: Predictions) -> Scores:
        return {}

    def _find_constant(self, parameters: Parameters, x: Floats) -> Floats | None:
        """Solve ``x @ c == 1`` in the estimable columns, as in ``0 + f``; None if impossible."""
        solution = np.zeros(x.shape[1])
        if x.size and (x[:, 0] == 1).all():
            solution[0] = 1
            return solution
        pairs = zip(parameters.layout, parameters.coef, strict=True)
        columns = sorted({c.column for c, b in pairs if c.column is not None and not np.isnan(b)})
        solution[columns] = np.linalg.lstsq(x[:, columns], np.ones(len(x)))[0]
        return solution if np.abs(x @ solution - 1).max() < 1e-8 else None

    def _compute_slope(self, predictions: Predictions) -> float:
        """Regress the response on `eta`. NaN if `eta` is constant or the slope is infinite."""
        eta, intercept = predictions.eta, predictions.has_intercept
        try:
            estimate = self._fit_slope(np.column_stack([np.ones((len(eta), +intercept)), eta]))
        except CmcError:  # no slope gives valid means
            return np.nan
        layout = self.likelihood.coefficients([""] * (1 + intercept), intercept)
        slopes = estimate.coef[[c.column == intercept for c in layout]]
        is_valid = estimate.converged and not estimate.unbounded and len(slopes) == 1
        return float(slopes[0]) if is_valid else np.nan

    def _fit_slope(self, x: Floats) -> Estimate:
        return self.likelihood.fit(x)

    def _fit_intercepts(self, eta: Floats, intercept: bool) -> Estimate:
        """Fit the model without terms, with `eta` added to its offset."""
        obs = self.likelihood.obs
        shifted = replace(self.likelihood, obs=replace(obs, offset=obs.offset + eta[:, 0]))
        return shifted.fit(np.ones((len(eta), int(intercept))))


class SlopeScorer(Scorer):
    """The scorer of a class whose predictions have no response scale, such as a user's."""

    def shrink_parameters(
        self, parameters: Parameters, x: Floats, estimate: Estimate, factor: float
    ) -> Parameters:
        """Shrink, after checking that an offset can replace the terms in the likelihood."""
        predictions = self.predict(parameters, x)
        refit = self._fit_intercepts(predictions.eta, predictions.has_intercept)
        if not np.isclose(refit.loglik, estimate.loglik, 1e-6, 1e-6):
            remedy = (
                "its fit must have a log-likelihood, and add obs.offset to its linear predictor"
            )
            raise_unsupported(self.likelihood, "shrinkage", remedy)
        return super().shrink_parameters(parameters, x, estimate, factor)
