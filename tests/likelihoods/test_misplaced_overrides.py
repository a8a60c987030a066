"""An override on the wrong interface must not be ignored silently."""

import numpy as np
import pytest

from cmcformula import CmcError, Estimate, Likelihood, glm


class LikelihoodWithPredict(Likelihood):
    name = "log-normal"

    def fit(self, x, start=None):
        coef, rss = np.linalg.lstsq(x, np.log(self.obs.y))[:2]
        return Estimate(coef=coef, loglik=-rss[0] / 2)

    def covariance(self, x, estimate):
        return np.linalg.inv(x.T @ x)

    def predict(self, parameters, rows, kind, se_fit):
        return np.exp(parameters.compute_linear_predictor(rows.values))


def test_predict_on_likelihood_raises_cmc_error():
    data = {"a": np.arange(6.0), "y": [1, 3, 2, 5, 4, 9]}
    fit = glm("y ~ a", data, LikelihoodWithPredict())
    with pytest.raises(CmcError, match="make_prediction_model"):
        fit.predict(data)
