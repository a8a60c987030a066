"""`max_correlation` weights the rows by `survey_weights`."""

import numpy as np
import pandas as pd
import pytest

from cmcformula import cmc


@pytest.mark.parametrize(("margin", "model_count"), [(-0.01, 3), (0.01, 4)])
def test_max_correlation_uses_survey_weights(margin, model_count):
    a, b, y = np.random.default_rng(0).normal(size=(3, 200))
    weights = np.where(a * b > 0, 10.0, 1.0)
    covariance = np.cov(a, b, aweights=weights)
    limit = covariance[0, 1] / np.sqrt(covariance.diagonal().prod()) + margin
    data = pd.DataFrame({"a": a, "b": b, "y": y, "w": weights})
    selection = cmc("y ~ a + b", data, survey_weights="w", max_correlation=limit)
    assert selection.n_models == model_count
