"""`step` rejects sampling weights that would be interpreted as frequency weights."""

import numpy as np
import pandas as pd
import pytest

from cmcformula import CmcError, CmcWarning, coxph, glm, multinom, polr, step


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 120))
    latent, weights = x + rng.logistic(size=120), rng.uniform(500, 2000, 120)
    columns = {"x": x, "z": z, "w": weights, "time": np.exp(-latent)}
    return pd.DataFrame(columns).assign(b=latent > 0, grade=np.digitize(latent, [-1, 1]))


@pytest.mark.parametrize(
    ("fitter", "response", "options"),
    [
        (glm, "b", {"family": "binomial"}),
        (polr, "grade", {}),
        (multinom, "grade", {}),
        (coxph, "Surv(time, b)", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:The numbers of successes")
@pytest.mark.filterwarnings("ignore:The weights have mean")
def test_step_rejects_weights_unless_declared_as_counts(fitter, response, options, data):
    formula = f"{response} ~ x + z"
    with pytest.raises(CmcError, match="freq_weights"):
        step(fitter(formula, data, weights="w", **options), trace=False)
    declared = fitter(formula, data, freq_weights="w", **options)
    with pytest.warns(CmcWarning, match="counts of cases"):
        assert "x" in step(declared.update(". ~ . - z"), trace=False).terms
    with pytest.raises(CmcError, match="freq_weights"):
        step(declared.update(weights="2 * w"), trace=False)


def test_forward_step_validates_integer_weights_on_upper_scope(data):
    with pytest.raises(CmcError, match="survey_weights"):
        step(glm("b ~ 1", data, "binomial", weights=data.w.round()), "~ x + z", trace=False)


def test_step_accepts_precision_weights(data):
    assert "x" in step(glm("log(time) ~ x + z", data, weights="w"), trace=False).terms
