"""Selections and warnings when the response is more dispersed than its family assumes."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from cmcformula import CMC, cmc, glm, glmer
from cmcformula.errors import DispersionWarning, SeparationWarning


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200, 3)), columns=list("abc"))
    data = data.assign(g=data.index % 10, row_id=data.index)
    eta = 0.3 * data.a + 0.5 * rng.normal(size=10)[data.g]
    noisy_eta = eta + rng.normal(size=200)
    return data.assign(
        cost=np.exp(0.3 * data.a + 1.6 * rng.normal(size=200)),
        waiting_time=rng.gamma(5, size=200),
        count=rng.poisson(np.exp(1 + eta)),
        noisy_count=rng.poisson(np.exp(1 + noisy_eta)),
        successes=rng.binomial(10, stats.logistic.cdf(noisy_eta)),
    )


@pytest.mark.parametrize("family", ["Gamma(log)", "inverse.gaussian(log)"])
def test_lr_uses_the_pearson_dispersion_and_aic_uses_loglik(data, family):
    selection, full = cmc("cost ~ a + b + c", data, family), glm("cost ~ a + b + c", data, family)
    table = selection.ml_set
    fits = [glm(" + ".join(["cost ~ 1", *terms]), data, family) for terms in table.terms]
    expected = np.array([fit.deviance - full.deviance for fit in fits]) / full.dispersion
    assert_allclose(table.lr, expected, atol=1e-4)
    assert_allclose(table.aic, [fit.aic for fit in fits])
    for cutoff, size in [(expected[0] * 1.01, 0), (expected[0] * 0.99, 1)]:
        alpha = stats.chi2.sf(cutoff, 4)
        assert selection.select(CMC(alpha=alpha)).size == size
        assert selection.confidence_set(alpha)["size"].min() == size


def test_summary_reports_discrepancy_from_pearson_dispersion(data):
    for response, is_expected in [("cost", True), ("waiting_time", False)]:
        summary = str(cmc(f"{response} ~ a + b", data, "Gamma(log)").summary())
        assert ("far from Pearson's" in " ".join(summary.split())) == is_expected


@pytest.mark.parametrize(
    ("response", "family"),
    [("noisy_count", "poisson"), ("cbind(successes, 10 - successes)", "binomial")],
)
def test_mixed_selection_warns_of_overdispersion_without_observation_effects(
    data, response, family
):
    with pytest.warns(DispersionWarning, match=r"add \(1 \| row_id\)"):
        cmc(f"{response} ~ a + (1 | g)", data, family)
    with warnings.catch_warnings(action="error"):
        cmc(f"{response} ~ a + (1 | g) + (1 | row_id)", data, family)


def test_mixed_poisson_counts_give_no_warning(data):
    assert glmer("count ~ a + (1 | g)", data, "poisson").notes == ()


def test_glmer_names_the_separating_term(data):
    data = data.assign(y=(data.b > 0) | (data.index < 20), is_early=data.index < 20)
    with pytest.warns(SeparationWarning, match="separation by is_early:"):
        glmer("y ~ a + is_early + (1 | g)", data, "binomial")
