"""Exactness, input validation and workflows of Cox, clogit, ordinal and multinomial models."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.other_models import CLASSES, draw_problem, find_differences

from cmcformula import CmcError, CmcWarning, clogit, cmc, coxph, glm, multinom, polr

MODELS = {
    "cox": "Surv(time, status) ~ a + b + c + f + strata(half)",
    "clogit": "status ~ a + b + c + f + strata(set)",
    "ordinal": "grade ~ a + b + c + f",
    "multinomial": "grade ~ a + b + c + f",
}


@pytest.fixture
def data():
    rng = np.random.default_rng(7)
    a, b, c = rng.normal(size=(3, 200))
    return pd.DataFrame({"a": a, "b": b, "c": c, "f": rng.choice(list("pqr"), 200)}).assign(
        half=np.arange(200) % 2,
        set=np.arange(200) // 4,
        time=np.ceil(20 * rng.exponential(np.exp(-a))),
        status=(a + rng.logistic(size=200) > 0).astype(int),
        grade=pd.cut(a + rng.logistic(size=200), [-99, -1, 1, 99], labels=["lo", "mid", "hi"]),
    )


@pytest.mark.parametrize("family", CLASSES)
@pytest.mark.parametrize("seed", range(25))
def test_compiled_search_matches_oracle(compiled, family, seed):
    assert find_differences(draw_problem(family, seed)) == []


@pytest.mark.parametrize("family", CLASSES)
@pytest.mark.parametrize("seed", range(25, 29))
def test_interpreted_search_matches_oracle(interpreted, family, seed):
    assert find_differences(draw_problem(family, seed)) == []


@pytest.mark.parametrize("family", CLASSES)
def test_search_with_eight_terms_matches_oracle(compiled, family):
    assert find_differences(draw_problem(family, 3, terms=8)) == []


@pytest.mark.parametrize("family", CLASSES)
def test_selection_resampling_and_report_work_end_to_end(family, data, tmp_path):
    formula = MODELS[family]
    sel = cmc(formula, data, family, keep=["c"], criteria=["cmc", "bic"])
    assert sel.select("bic").terms == ("a", "c")
    assert_allclose(sel.model.coef, glm(sel.model.formula, data, family).coef, 1e-7)
    assert sel.df == {"ordinal": 5, "multinomial": 9}.get(family, 4)
    assert sel.nobs == (data.status.sum() if "status" in formula else 200)

    unpickled = pickle.loads(pickle.dumps(cmc(formula, data, family, keep=["c"], n_jobs=2)))
    assert unpickled.resume().ml_set.terms.tolist() == sel.ml_set.terms.tolist()
    resampled = sel.bootstrap(10, seed=1, n_jobs=1)
    assert resampled.terms.loc["a"].min() > 0.8 and resampled.terms.loc["c"].min() == 1
    validated = sel.cross_validate(4, seed=1, n_jobs=1)
    assert np.isfinite(validated.scores["deviance"]).all()
    split = cmc(formula, data, family, holdout=0.5, seed=1)
    assert split.nobs + split.model.nobs == sel.nobs
    report_path = sel.report(
        tmp_path / "page.html", bootstrap=resampled, cross_validation=validated
    )
    assert report_path.read_text().count("<svg") + report_path.read_text().count("<img") >= 6


@pytest.mark.parametrize(
    ("fitter", "formula", "changes", "message"),
    [
        (coxph, "Surv(time, status) ~ a", {"status": 0}, "no events"),
        (coxph, "Surv(b, time, status) ~ a", {"b": 5}, "not after the start"),
        (coxph, "Surv(time, status) ~ a", {"status": np.arange(200) % 3}, "0/1"),
        (coxph, "Surv(time, status) ~ a", {"time": pd.Timestamp("2020-01-01")}, "date"),
        (coxph, "time ~ a", {}, "Surv"),
        (clogit, "status ~ a", {}, "strata"),
        (clogit, "status ~ a + strata(set)", {"set": np.arange(200)}, "both a case and a control"),
        (polr, "f ~ a", {}, "ordered"),
        (polr, "set ~ a", {"set": np.arange(200)}, "200 levels"),
        (multinom, "f ~ a", {"f": [f"n{i}" for i in range(200)]}, "200 levels"),
        (multinom, "f ~ a", {"f": "p"}, "two or more levels"),
        (glm, "a ~ b + strata(f)", {}, "strata"),
        (polr, "Surv(time, status) ~ a", {}, "Surv"),
    ],
)
def test_invalid_input_errors_name_the_cause(fitter, formula, changes, message, data):
    with pytest.raises(CmcError, match=message):
        fitter(formula, data.assign(**changes))


def test_degenerate_data_warnings_name_the_cause(data):
    with pytest.warns(CmcWarning, match="Constant within every stratum: half"):
        assert np.isnan(coxph("Surv(time, status) ~ a + half + strata(half)", data).coef["half"])
    with pytest.warns(CmcWarning, match=r"Monotone likelihood \(separation\) in b"):
        coxph("Surv(time, status) ~ a + b", data.assign(b=(1 - data.status) * data.half))
    with pytest.warns(CmcWarning, match="separation by b"):
        multinom("grade ~ a + b", data.assign(b=(data.grade == "hi") * data.half))
    with pytest.warns(CmcWarning, match="Empty levels of grade: 'top'"):
        fit = polr("grade ~ a", data.assign(grade=data.grade.cat.add_categories("top")))
    assert_allclose(fit.coef, polr("grade ~ a", data).coef)
    uninformative_count = data.groupby("set").status.sum().isin([0, 4]).sum()
    assert f"{uninformative_count} with no contrast" in str(
        cmc(MODELS["clogit"], data, "clogit").summary()
    )
