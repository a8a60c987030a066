"""Compare constraints, rankings, averages and VIFs with single fits in every model class."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.enumeration import list_subsets
from oracle.wald import enumerate_wald_models
from support.every_class import build_every_class_data

from cmcformula import CmcError, cmc, glm

TERMS = ["a", "b", "c", "f"]
# Values are (response, term common to all models, options).
CLASSES = {
    "negative binomial": ("count", "1", {"family": "negative_binomial"}),
    "cox": ("Surv(time, event)", "strata(half)", {}),
    "clogit": ("event", "strata(group)", {"family": "clogit"}),
    "ordinal": ("grade", "1", {"family": "ordinal"}),
    "multinomial": ("grade", "1", {"family": "multinomial"}),
    "linear mixed": ("y", "(1 | group)", {}),
    "clustered cox": ("Surv(time, event)", "1", {"cluster": "group"}),
    "clustered": ("y", "1", {"cluster": "group"}),
    "clustered logistic": ("event", "1", {"family": "binomial", "cluster": "group"}),
}


@pytest.fixture(scope="module")
def data():
    return build_every_class_data()


@pytest.mark.parametrize("name", CLASSES)
def test_selection_and_average_match_single_fits(name, data):
    response, common_term, options = CLASSES[name]

    def build_formula(terms):
        return f"{response} ~ {' + '.join([*terms, common_term])}"

    sel = cmc(build_formula(TERMS), data, **options, max_terms=2, max_correlation=0.7)
    models = [terms for terms in list_subsets(TERMS, 2) if terms != ("b", "c")]
    assert sorted(sel.models()) == sorted(models)
    fits = {terms: glm(build_formula(terms), data, **options) for terms in models}
    ranking = sel.top(99, "aic").set_index("terms")
    if "cluster" in options:
        # A robust criterion comes from the full model's Wald statistics, not from the model's fit.
        family = "cox" if "Surv" in response else options.get("family", "gaussian")
        rows = data.assign(y=data["event"]) if family == "binomial" else data
        wald, _, _ = enumerate_wald_models(rows, family, TERMS, cluster="group")
        wald = wald.loc[[" ".join(terms) for terms in models]]
        values = dict(zip(models, wald["lr"] + 2 * wald["size"], strict=True))
        expected = dict(zip(models, wald["lr"], strict=True))
        assert ranking["lr"].to_dict() == pytest.approx(expected, rel=1e-4)
    else:
        values = {terms: fit.aic for terms, fit in fits.items()}
    deltas = {terms: value - min(values.values()) for terms, value in values.items()}
    assert ranking["delta"].to_dict() == pytest.approx(deltas, abs=1e-3)
    models_in_delta = sorted(
        (m for m in models if values[m] <= min(values.values()) + 16), key=values.get
    )
    assert (
        list(sel.top(criterion="aic", delta=16)["terms"]) == models_in_delta
        and len(models_in_delta) > 1
    )

    user_model = sel.select(terms=["c", "f"])
    assert_allclose(user_model.coef, fits["c", "f"].coef, 1e-6)
    lr = re.search(r"Its \w+ of (\S+)", " ".join(str(user_model.summary()).split()))[1]
    assert float(lr) == pytest.approx(ranking["lr"].to_dict()["c", "f"], abs=2e-3)

    average = sel.average("aic", delta=16)
    weights = np.exp(
        [-values[terms] / 2 + values[models_in_delta[0]] / 2 for terms in models_in_delta]
    )

    def assert_average_matches(actual, estimates, errors):
        fractions = np.where(np.isnan(estimates), 0, weights[:, None])
        fractions /= np.where(fractions.any(axis=0), fractions.sum(axis=0), np.nan)
        mean = np.sum(fractions * np.nan_to_num(estimates), axis=0)
        error = (
            np.sum(fractions * np.nan_to_num(errors**2 + (estimates - mean) ** 2), axis=0) ** 0.5
        )
        assert_allclose(actual.T, [mean, error], 2e-3, 1e-5)

    coef = np.array([fits[terms].coef.reindex(average.coef.index) for terms in models_in_delta])
    variances = (pd.Series(np.diag(fits[m].vcov), fits[m].coef.index) for m in models_in_delta)
    errors = np.sqrt([variance.reindex(average.coef.index) for variance in variances])
    assert_average_matches(average.tidy(conditional=True)[["estimate", "std_error"]], coef, errors)
    assert_average_matches(
        average.tidy()[["estimate", "std_error"]], *np.nan_to_num([coef, errors])
    )
    assert_allclose(average.confint().mean(axis=1), average.coef, atol=1e-12)

    new, likelihood = data[::17], sel._selector.likelihood
    kinds = set(likelihood.make_prediction_model().averaged_types) - {"expected", "survival"}
    for kind in kinds if likelihood.make_prediction_model().has_standard_errors else ():
        estimates = np.array(
            [fits[terms].predict(new, kind, se_fit=True) for terms in models_in_delta]
        )
        assert_average_matches(
            average.predict(new, kind, se_fit=True), estimates[..., 0], estimates[..., 1]
        )
    if not likelihood.make_prediction_model().has_standard_errors:
        with pytest.raises(CmcError, match="se_fit"):
            average.predict(new, se_fit=True)
    with pytest.raises(CmcError, match="only for the gaussian"):
        sel.select("cp")
    vif_table = sel.full.vif()
    assert list(vif_table["adjusted"] > 1.5) == [False, True, True, False]
