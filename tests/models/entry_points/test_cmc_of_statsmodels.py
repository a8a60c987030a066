"""cmc(result), against the formula call and against statsmodels' own tests and refits."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.base._penalties import L2
from statsmodels.miscmodels.ordinal_model import OrderedModel

from cmcformula import CmcError, cmc, load

pytestmark = pytest.mark.filterwarnings("ignore")
RIGHT, POISSON, BINOMIAL = "x + z + f", sm.families.Poisson(), sm.families.Binomial()


def make_data(n=180):
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(n, 2)), rng.permutation(n) + 5, ["x", "z"])
    data = data.assign(f=rng.choice(["a", "B", "c"], n), g=rng.permutation(n) % 30)
    data = data.assign(t=rng.uniform(1, 3, n), k=rng.integers(1, 4, n), h=rng.integers(0, 2, n))
    eta = 0.6 * data["x"] + 0.5 * (data["f"] == "c") + 0.6 * rng.normal(size=30)[data["g"]]
    data = data.assign(y=eta + rng.normal(size=n), n=rng.poisson(data["t"] * np.exp(eta)))
    data = data.assign(b=(data["y"] > 0.2) * 1, o=np.digitize(data["y"], [-0.5, 0.7]))
    data = data.assign(time=np.ceil(20 * rng.exponential(np.exp(-eta))), e=rng.random(n) < 0.8)
    return data.assign(
        gap=data["z"].where(rng.random(n) > 0.1), answer=np.where(data["b"], "yes", "no")
    )


DATA = make_data()
CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": DATA["g"]}}


def cube(x):
    return x**3


@pytest.fixture(params=["patsy", "formulaic"])
def engine(request, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", request.param)
    return request.param


def assert_same_selection(actual, expected):
    assert (actual.nobs, actual.df) == (expected.nobs, expected.df)
    assert list(actual.ml_set["terms"]) == list(expected.ml_set["terms"])
    assert_allclose(actual.ml_set["lr"], expected.ml_set["lr"], atol=1e-4)
    assert list(actual.selections["terms"]) == list(expected.selections["terms"])


def fit_glm(response, family, fit_options=None, **options):
    return smf.glm(f"{response} ~ {RIGHT}", DATA, family=family, **options).fit(**fit_options or {})


EQUIVALENTS = {
    "OLS": (lambda: smf.ols(f"y ~ {RIGHT}", DATA).fit(), "y", {}),
    "WLS": (
        lambda: smf.wls(f"y ~ {RIGHT}", DATA, weights=1 / DATA["t"]).fit(),
        "y",
        {"weights": "1 / t"},
    ),
    "HC1": (lambda: smf.ols(f"y ~ {RIGHT}", DATA).fit(cov_type="HC1"), "y", {"robust": True}),
    "two-way": (
        lambda: (
            smf.ols(f"y ~ {RIGHT}", DATA)
            .fit()
            .get_robustcov_results("cluster", groups=np.c_[DATA["g"], DATA.index % 20])
        ),
        "y",
        {"cluster": [DATA["g"], DATA.index % 20]},
    ),
    "subset": (
        lambda: smf.ols(f"y ~ {RIGHT}", DATA, subset=DATA["t"] > 1.5).fit(),
        "y",
        {"subset": "t > 1.5"},
    ),
    "missing weights": (
        lambda: smf.wls(f"y ~ {RIGHT}", DATA, weights=DATA["gap"] ** 2, missing="drop").fit(),
        "y",
        {"weights": "gap^2"},
    ),
    "Logit": (
        lambda: smf.logit(f"b ~ {RIGHT}", DATA).fit(disp=0, **CLUSTERED),
        "b",
        {"family": "binomial", "cluster": "g"},
    ),
    "Probit": (
        lambda: smf.probit(f"b ~ {RIGHT}", DATA).fit(disp=0),
        "b",
        {"family": "binomial", "link": "probit"},
    ),
    "Poisson": (
        lambda: smf.poisson(f"n ~ {RIGHT}", DATA, exposure=DATA["t"]).fit(disp=0),
        "n",
        {"family": "poisson", "exposure": "t"},
    ),
    "NegativeBinomial": (
        lambda: smf.negativebinomial(f"n ~ {RIGHT}", DATA, offset=np.log(DATA["t"])).fit(disp=0),
        "n",
        {"family": "negative_binomial", "exposure": "t"},
    ),
    "NegativeBinomialP": (
        lambda: sm.NegativeBinomialP.from_formula(f"n ~ {RIGHT}", DATA).fit(disp=0),
        "n",
        {"family": "negative_binomial"},
    ),
    "quasi": (lambda: fit_glm("n", POISSON, {"scale": "X2"}), "n", {"family": "quasipoisson"}),
    "counts": (
        lambda: fit_glm("b", BINOMIAL, freq_weights=DATA["k"]),
        "b",
        {"family": "binomial", "freq_weights": "k"},
    ),
    "trials": (lambda: fit_glm("n + k", BINOMIAL), "cbind(n, k)", {"family": "binomial"}),
    "Gamma": (
        lambda: fit_glm("time", sm.families.Gamma(sm.families.links.Log()), var_weights=DATA["t"]),
        "time",
        {"family": "Gamma", "link": "log", "weights": "t"},
    ),
    "first level": (
        lambda: fit_glm("answer", sm.families.Binomial(sm.families.links.CLogLog())),
        "I(1 - b)",
        {"family": "binomial", "link": "cloglog"},
    ),
    "repeats": (
        lambda: fit_glm("y", sm.families.Gaussian(), freq_weights=DATA["k"]),
        "y",
        {"data": DATA.loc[DATA.index.repeat(DATA["k"])]},
    ),
    "MNLogit": (
        lambda: smf.mnlogit(f"o ~ {RIGHT}", DATA).fit(disp=0),
        "o",
        {"family": "multinomial"},
    ),
    "OrderedModel": (
        lambda: OrderedModel.from_formula(f"o ~ {RIGHT}", DATA).fit(method="bfgs", disp=0),
        "o",
        {"family": "ordinal", "link": "probit"},
    ),
    "PHReg": (
        lambda: smf.phreg(
            f"time ~ {RIGHT}", DATA, status="e", strata="h", entry=DATA["time"] // 3
        ).fit(),
        "Surv(time %/% 3 - 0.5, time, e) ~ strata(h) +",
        {"ties": "breslow"},
    ),
    "ConditionalLogit": (
        lambda: smf.conditional_logit("b ~ 0 + x + z", data=DATA, groups=DATA["g"]).fit(disp=0),
        "b ~ x + z + strata(g)",
        {"family": "clogit"},
    ),
    "MixedLM": (lambda: smf.mixedlm(f"y ~ {RIGHT}", DATA, groups="g").fit(), "y ~ (1 | g) +", {}),
    "variance components": (
        lambda: smf.mixedlm("y ~ x + z", DATA, "1", {"v": "0 + C(h)"}, groups="g").fit(),
        "y ~ x + z + (1 | g/h)",
        {},
    ),
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_result_gives_the_selection_of_the_formula_call(name):
    fit_result, start, options = EQUIVALENTS[name]
    formula = f"{start} ~ {RIGHT}" if "~" not in start else start + RIGHT * start.endswith("+")
    assert_same_selection(cmc(fit_result()), cmc(formula, **{"data": DATA} | options))


@pytest.mark.parametrize(
    "right",
    [
        "C(f, Treatment('c')) * x + np.log(t) + I(x**2) + Q('odd name')",
        "f + cube(gap) + shift(z, amount) + ranked + code + C(k, Sum)",
        "0 + f:x + bs(z, df=4) + I(x > 0) + x.abs() + I(k % 2)",
        "cr(x, df=4, constraints='center') + standardize(z) + C(np.digitize(t, [2]))",
    ],
)
def test_formula_dialects_keep_their_coding_and_predictions(engine, right):
    def shift(x, amount):
        return np.exp(x - amount)

    amount = 0.5  # noqa: F841
    data = DATA.assign(
        ranked=pd.Categorical(DATA["o"] // 2, ordered=True), code=DATA["h"].astype(str)
    )
    data = data.assign(**{"odd name": DATA["t"] ** 2})
    data = data.set_axis(np.arange(len(DATA)) // 2) if engine == "patsy" else data
    original = data.copy()
    result = smf.ols(f"np.sqrt(time) ~ {right}", data).fit()
    full = cmc(result).full
    assert_allclose(full.fitted, result.fittedvalues)
    assert_allclose(
        full.predict(data.loc[data["gap"].notna() | ("gap" not in right)][:9]),
        result.fittedvalues[:9],
    )
    assert_allclose(np.sort(full.coef), np.sort(result.params), rtol=0.01)
    pd.testing.assert_frame_equal(data, original)


def test_labels_are_those_of_the_formula_call(engine):
    formula = "y ~ C(f, Treatment('c')) * x + np.log(t) + I(x**2) + cube(z)"
    actual = cmc(smf.ols(formula, DATA).fit(), keep=["np.log(t)"])
    expected = cmc(formula, DATA, keep=["np.log(t)"], functions={"cube": cube})
    assert actual.full.terms == expected.full.terms
    assert_allclose(actual.ml_set["lr"], expected.ml_set["lr"], atol=1e-9)


def test_exposure_column_is_read_from_new_data():
    result = smf.poisson("n ~ x", DATA, exposure=DATA["t"]).fit(disp=0)
    new = DATA[:3].assign(t=10.0)
    assert_allclose(
        cmc(result).full.predict(new, "response"), result.predict(new, exposure=new["t"])
    )


REFITS = {
    "GEE": lambda f: smf.gee(
        f"n ~ {f}",
        "g",
        DATA,
        family=POISSON,
        exposure=DATA["t"],
        cov_struct=sm.cov_struct.Exchangeable(),
    ).fit(),
    "GEE autoregressive": lambda f: smf.gee(
        f"y ~ {f}", "g", DATA, cov_struct=sm.cov_struct.Autoregressive(grid=True)
    ).fit(cov_type="bias_reduced"),
    "RLM": lambda f: smf.rlm(f"y ~ {f}", DATA, M=sm.robust.norms.TukeyBiweight()).fit(cov="H2"),
    "QuantReg": lambda f: smf.quantreg(f"y ~ {f}", DATA).fit(q=0.3, vcov="iid", kernel="gau"),
    "HC3": lambda f: smf.wls(f"y ~ {f}", DATA, weights=DATA["t"]).fit(cov_type="HC3"),
    "HAC": lambda f: smf.ols(f"y ~ {f}", DATA).fit(
        cov_type="HAC", cov_kwds={"maxlags": 3}, use_t=True
    ),
    "loglog": lambda f: smf.glm(
        f"b ~ {f}", DATA, family=sm.families.Binomial(sm.families.links.LogLog())
    ).fit(),
    "nb1": lambda f: smf.negativebinomial(f"n ~ {f}", DATA, loglike_method="nb1").fit(
        disp=0, maxiter=200
    ),
}


@pytest.mark.parametrize("name", REFITS)
def test_other_classes_use_their_own_wald_statistics_and_refits(name):
    result = REFITS[name](RIGHT)
    selection, expected = cmc(result), {}
    coef, covariance = result.params, result.cov_params()
    for dropped in (*combinations("xzf", k) for k in range(4)):
        names = [name for name in coef.index if name[0] in dropped]
        wald = coef[names] @ np.linalg.solve(covariance.loc[names, names], coef[names])
        expected[4 - len(names)] = min(expected.get(4 - len(names), np.inf), wald)
    assert_allclose(selection.ml_set["lr"], [expected[k] for k in range(5)], rtol=1e-3, atol=1e-9)
    fit = selection.select(size=1)
    refit = REFITS[name](" + ".join(fit.terms))
    actual = fit.tidy()[["estimate", "std_error", "p_value"]].T
    assert_allclose(
        actual, np.array([refit.params, refit.bse, refit.pvalues])[:, :2], rtol=2e-3, atol=1e-9
    )
    assert type(fit.to_statsmodels().model) is type(result.model)
    assert "Wald" in str(selection.summary())


def test_gee_selection_predicts_resamples_pickles_and_saves(tmp_path):
    data = DATA.set_axis(np.zeros(len(DATA), int))
    result = smf.gee("b ~ x + gap", "g", data, family=sm.families.Binomial()).fit()
    selection = pickle.loads(pickle.dumps(cmc(result)))
    assert_allclose(selection.full.predict(data.dropna(), "response"), result.fittedvalues, 1e-6)
    assert_allclose(selection.full.drop1().loc["x", "Chisq"], result.tvalues["x"] ** 2, 1e-5)
    saved = load(selection.full.save(tmp_path / "fit.json"))
    assert_allclose(saved.predict(data.dropna(), "response"), result.fittedvalues, 1e-6)
    assert_allclose(saved.tidy()["std_error"], result.bse, 1e-5)
    assert selection.bootstrap(2, seed=0, n_jobs=1).drawn == "groups"
    folds = selection.cross_validate(2, seed=0, n_jobs=1).assignment.to_numpy()
    assert (pd.Series(folds).groupby(data.dropna()["g"].to_numpy()).nunique() == 1).all()
    with pytest.raises(CmcError, match="only for the rows"):
        selection.full.update(data=data.assign(b=DATA["h"].to_numpy()))


@pytest.mark.parametrize(
    ("make_model", "options", "family"),
    [
        (lambda: smf.logit("b ~ x + z", DATA), {"method": "nm", "maxiter": 2}, "binomial"),
        (lambda: smf.poisson("n ~ x + z", DATA), {"method": "bfgs", "gtol": 0.5}, "poisson"),
        (lambda: smf.glm("n ~ x + z", DATA, family=POISSON), {"tol": 100}, "poisson"),
        (lambda: smf.negativebinomial("n ~ x + z", DATA), {"maxiter": 1}, "negative_binomial"),
        (
            lambda: OrderedModel.from_formula("o ~ x + z", DATA, distr="logit"),
            {"maxiter": 9},
            "ordinal",
        ),
    ],
)
def test_unconverged_result_gives_the_selection_of_the_formula(make_model, options, family):
    model = make_model()
    actual = cmc(model.fit(disp=0, **options))
    assert_same_selection(actual, cmc(model.formula, DATA, family))
    assert "optimiser stopped" in " ".join(str(actual.summary()).split())


def fit_and_change_data():
    result = smf.ols("y ~ x", data := DATA.copy()).fit()
    data["x"] = data["z"]
    return result


@pytest.mark.parametrize(
    ("make_result", "message"),
    [
        (lambda: sm.OLS(DATA["y"], DATA[["x", "z"]]).fit(), "made from arrays.*formula"),
        (lambda: smf.ols("y ~ x", DATA), r"call its fit\(\)"),
        (lambda: smf.ols("y ~ x + z", DATA).fit_regularized(alpha=0.1), "regularized"),
        (lambda: smf.ols("y ~ x + z", DATA).fit_regularized(alpha=0.7, refit=True), "regularized"),
        (lambda: smf.logit("b ~ x", DATA).fit_regularized(alpha=3, disp=0), "regularized"),
        (
            lambda: smf.glm("n ~ x + z", DATA, family=POISSON).fit_constrained("x = z"),
            "constrained",
        ),
        (
            lambda: smf.glm("n ~ x + z", DATA, family=POISSON).fit_regularized(alpha=1, refit=True),
            "is regularized",
        ),
        (lambda: smf.mixedlm("y ~ x", DATA, groups="g").fit(fe_pen=L2(9)), "is regularized"),
        (lambda: smf.rlm("time ~ x", DATA).fit(maxiter=2), "refitting"),
        (
            lambda: smf.mnlogit("o ~ x", DATA).fit(disp=0, cov_type="HAC", cov_kwds={"maxlags": 1}),
            "no equivalent",
        ),
        (fit_and_change_data, "changed"),
    ],
)
def test_unsupported_results_raise_cmc_error(make_result, message):
    result = make_result()
    with pytest.raises(CmcError, match=message):
        cmc(result)


def test_serially_correlated_rows_are_not_resampled():
    with pytest.raises(CmcError, match="serial"):
        cmc(REFITS["HAC"](RIGHT)).bootstrap(2)
