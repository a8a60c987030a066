"""Time origin, rounding ties, negative times and fitted values; see fixtures/clusters.R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.paths import load_fixture

import cmcformula
from cmcformula import CmcError, cmc, coxph

R = load_fixture("clusters")
DATA = pd.DataFrame(R["data"])
FORMULAS = ["Surv(time, status) ~ x + z", "Surv(start, time, status) ~ x + z + strata(region)"]


def compute_results(formula, data, times):
    fit, new = coxph(formula, data), data[:20]
    return [
        fit.coef,
        [fit.loglik, fit.concordance, fit.concordance_se],
        *(fit.cox_zph(transform) for transform in ("km", "rank", "identity")),
        fit.predict(new, "expected"),
        fit.predict(new, "survival", times=times),
        fit.survfit(new, times)[["surv", "std_error"]],
        cmc(formula, data).ml_set["loglik"],
    ]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize(
    ("origin", "unit"), [(1.7e9, 1), (1.7e12, 1), (1.7e15, 1), (1.7e9, 1e-3), (-1e6, 1), (0, 1e-12)]
)
def test_results_do_not_depend_on_origin_or_unit(formula, origin, unit):
    times = np.array([2, 7.25, 15])
    shifted = DATA.assign(start=origin + unit * DATA.start, time=origin + unit * DATA.time)
    actual = compute_results(formula, shifted, origin + unit * times)
    for result, expected in zip(actual, compute_results(formula, DATA, times), strict=True):
        assert_allclose(result, expected, rtol=1e-6 if unit == 1 else 1e-4)


def test_outlying_time_does_not_create_ties():
    data = DATA.assign(time=np.where(DATA.index == 0, 0, DATA.time))
    shifted = data.assign(time=np.where(data.time > 0, data.time + 1.7e9, 0))
    assert_allclose(coxph(FORMULAS[0], shifted).loglik, coxph(FORMULAS[0], data).loglik)


@pytest.mark.parametrize("origin", [0, 1.7e9])
@pytest.mark.parametrize("entry_scale", [1, 2000])
def test_times_equal_up_to_rounding_are_tied(origin, entry_scale):
    entry = np.random.default_rng(0).uniform(0, entry_scale, len(DATA))
    noisy = DATA.assign(time=(entry + DATA.time / 10) - entry + origin)
    actual = compute_results(FORMULAS[0], noisy, origin + np.array([0.7 - 0.4, 0.1 + 0.2]))
    for result, expected in zip(actual, compute_results(FORMULAS[0], DATA, [3, 3]), strict=True):
        assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize("fitter", [coxph, cmc])
@pytest.mark.parametrize(
    ("formula", "column", "code"),
    [(FORMULAS[0], "time", -99), (FORMULAS[0], "time", -1), (FORMULAS[1], "start", -999)],
)
def test_missing_value_codes_raise(fitter, formula, column, code):
    data = DATA.assign(**{column: DATA[column].where(DATA.index % 50 != 7, code)})
    with pytest.raises(CmcError, match=rf"negative \('{code}'\) in 6 rows.*index 7.*NaN"):
        fitter(formula, data)
    assert (
        fitter(formula, data, subset=f"{column} >= 0").nobs == DATA.status[data[column] >= 0].sum()
    )


def test_missing_value_code_in_newdata_raises():
    with pytest.raises(CmcError, match="negative time -99"):
        coxph(FORMULAS[0], DATA).predict(DATA[:2].assign(time=[5, -99]), "survival")


def test_valid_negative_times_are_accepted():
    expected = coxph("Surv(start, time, status) ~ x", DATA).loglik
    for shift in (9, 99, 1000):
        assert_allclose(
            coxph(f"Surv(start - {shift}, time - {shift}, status) ~ x", DATA).loglik, expected
        )
    expected = coxph("Surv(time, status) ~ x", DATA).loglik
    assert_allclose(coxph("Surv(0 * time - 99, time, status) ~ x", DATA).loglik, expected)
    assert_allclose(coxph("Surv(time - 20, status, origin = -19) ~ x", DATA).loglik, expected)


@pytest.mark.parametrize("case", R["cox"], ids=lambda case: case["formula"])
@pytest.mark.filterwarnings("ignore:The weights have mean")
def test_fitted_values_and_centring_match_r(case):
    fit = getattr(cmcformula, case["fitter"])(case["formula"], DATA, weights=case["weights"])
    assert_allclose(fit.fitted[:6], case["fitted"], atol=1e-6)
    assert_allclose(fit.predict(DATA[:6]), case["lp"], atol=1e-6)
