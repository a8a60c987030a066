"""User-defined model classes support every feature through the `Likelihood` interface.

statsmodels gives the expected values.
"""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle.enumeration import list_subsets
from scipy import special, stats
from statsmodels.discrete.conditional_models import ConditionalLogit

from cmcformula import (
    CMC,
    CmcError,
    Estimate,
    Fitted,
    FoldScorer,
    Likelihood,
    PredictionModel,
    cmc,
    glm,
    simulate,
    step,
)
from cmcformula.likelihoods.estimate import Coefficient
from cmcformula.likelihoods.rows import Rows
from cmcformula.numerics.linalg import compute_r_factor

TERMS = ("a", "b", "c", "d")
FORMULA = "y ~ a + b + c + d"


class Exponential(Likelihood):
    """Exponential regression with a log link; implements only the required members."""

    name = "exponential"

    def fit(self, x, start=None):
        y, coef = self.obs.y, np.zeros(x.shape[1])
        for _ in range(60):
            coef += np.linalg.lstsq(x, y * np.exp(-x @ coef) - 1)[0]
        return Estimate(coef=coef, loglik=-(x @ coef + y * np.exp(-x @ coef)).sum())

    def covariance(self, x, estimate):
        return np.linalg.inv(x.T @ x)


class DiscreteChoice(Likelihood):
    """Discrete choice model; `build_alternatives` returns the features and the choice mask."""

    def fit(self, x, start=None):
        coef = np.zeros(self.build_alternatives(x)[0].shape[2])
        for _ in range(12):
            _, score, information = self.evaluate_loglik(x, coef)
            coef += np.linalg.solve(information, score)
        return Estimate(coef=coef, loglik=self.evaluate_loglik(x, coef)[0])

    def covariance(self, x, estimate):
        return np.linalg.inv(self.evaluate_loglik(x, estimate.coef)[2])

    def make_fold_scorer(self):
        return DiscreteChoiceScorer(self)

    def evaluate_loglik(self, x, coef):
        features, chosen = self.build_alternatives(x)
        log_probabilities = special.log_softmax(features @ coef, axis=1)
        centred = features - (np.exp(log_probabilities)[..., None] * features).sum(
            axis=1, keepdims=True
        )
        information = np.einsum("io,ioj,iok->jk", np.exp(log_probabilities), centred, centred)
        return log_probabilities[chosen].sum(), centred[chosen].sum(axis=0), information


@dataclass(frozen=True)
class ThreeWay(DiscreteChoice):
    """Multinomial logit with two coefficients per column, an option and DataFrame predictions."""

    name = "three-way"
    levels: str = "xyz"

    def build_alternatives(self, x):
        features = np.einsum("ol,ij->iolj", np.eye(3)[:, 1:], x).reshape(len(x), 3, -1)
        return features, self.obs.y[:, None] == np.arange(3)

    def coefficients(self, columns, intercept):
        return [
            Coefficient(n, index, level)
            for level in self.levels[1:]
            for index, n in enumerate(columns)
        ]

    def make_prediction_model(self):
        return ThreeWayPrediction(self.name, self.levels)


@dataclass(frozen=True)
class ThreeWayPrediction(PredictionModel):
    types = averaged_types = ("probs",)
    has_standard_errors = False
    levels: str

    def predict(self, parameters, rows, kind, se_fit):
        eta = [parameters.compute_linear_predictor(rows.values, level) for level in self.levels]
        return pd.DataFrame(special.softmax(eta, axis=0).T, rows.index, list(self.levels))


class DiscreteChoiceScorer(FoldScorer):
    def compute_deviance(self, x, estimate):
        return -2 * self.likelihood.evaluate_loglik(x, estimate.coef)[0]


class MatchedPairs(DiscreteChoice):
    """Matched pairs with IDs in the offset: no intercept, nobs = events, resampled by pair."""

    name = "matched"

    def rows(self, design):
        pairs = np.unique(design.offset, return_inverse=True)[1]
        return Rows(design.response, design.weights, 0 * design.offset, groups=pairs)

    @property
    def nobs(self):
        return int(self.obs.y.sum())

    def build_alternatives(self, x):
        assert (np.bincount(self.obs.groups) == 2).all()
        order = np.argsort(self.obs.groups, kind="stable").reshape(-1, 2)
        return x[order][..., 1:], self.obs.y[order] == 1

    def coefficients(self, columns, intercept):
        return super().coefficients(columns, intercept)[1:]

    def factor(self, x, intercept):
        within = x - pd.DataFrame(x).groupby(self.obs.groups).transform("mean").to_numpy()
        return compute_r_factor([np.ones(len(x)), within, self.obs.y])

    def make_fitted(self, design, matrix, estimate):
        return MatchedPairsFitted(self, design, matrix, estimate)


class MatchedPairsFitted(Fitted):
    extensions = ("n_pairs",)

    def n_pairs(self):
        return len(self.obs.y) // 2


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(120, 4)), columns=TERMS)
    eta = (frame["a"] - 0.7 * frame["c"]).to_numpy()
    pair = np.arange(120) // 2
    utility = pd.Series(eta + rng.gumbel(size=120))
    return {
        "exponential": frame.assign(y=rng.exponential(np.exp(0.6 * eta))),
        "three-way": frame.assign(
            y=(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(120, 3))).argmax(1)
        ),
        "matched": frame.assign(
            y=1 * (utility == utility.groupby(pair).transform("max")), pair=pair
        ),
    }


def fit_reference(name, frame, terms):
    """Return statsmodels' log-likelihood, coefficients and standard errors."""
    x = np.c_[np.ones(len(frame)), frame[list(terms)]]
    if name == "exponential":
        model = sm.GLM(frame["y"], x, sm.families.Gamma(sm.families.links.Log()))
        fit = model.fit(scale=1.0, tol=1e-13)
    elif name == "three-way":
        fit = sm.MNLogit(frame["y"], x).fit(disp=False)
    elif not terms:
        return -len(frame) / 2 * np.log(2), [], []
    else:
        fit = ConditionalLogit(frame["y"], x[:, 1:], groups=frame["pair"]).fit(method="newton")
    return fit.llf, np.ravel(fit.params, "F"), np.ravel(fit.bse, "F")


def build_arguments(likelihood, data):
    offset = "pair" if isinstance(likelihood, MatchedPairs) else None
    return {"data": data[likelihood.name], "family": likelihood, "offset": offset}


parametrize_likelihoods = pytest.mark.parametrize(
    "likelihood", [Exponential(), ThreeWay(), MatchedPairs()], ids=repr
)


@parametrize_likelihoods
def test_single_fit_and_tables_match_statsmodels(likelihood, data):
    name, frame = likelihood.name, data[likelihood.name]
    fit = pickle.loads(pickle.dumps(glm(FORMULA, **build_arguments(likelihood, data))))
    loglik, coef, error = fit_reference(name, frame, TERMS)
    assert_allclose(fit.tidy()[["estimate", "std_error"]].T, [coef, error], 1e-4)
    assert_allclose(fit.confint().iloc[:, 1], coef + stats.norm.isf(0.025) * error, 1e-4)
    assert_allclose([fit.loglik, fit.aic], [loglik, 2 * len(coef) - 2 * loglik], 1e-8)
    assert fit.size == 4 and fit.family == likelihood
    assert "Pr(>|z|)" in str(fit.summary()) and f"AIC: {fit.aic:.5g}" in repr(fit)

    drop1_logliks = [
        fit_reference(name, frame, np.delete(TERMS, index).tolist())[0] for index in range(4)
    ]
    assert_allclose(
        fit.drop1(test="Chisq")["LRT"].iloc[1:], 2 * (loglik - np.array(drop1_logliks)), 1e-5
    )
    sequential_logliks = [fit_reference(name, frame, TERMS[:k])[0] for k in range(5)]
    assert_allclose(fit.anova()["loglik"], sequential_logliks, 1e-8)
    smaller = fit.update(". ~ . - a")
    assert smaller.anova(fit)["Chisq"].iloc[1] == pytest.approx(2 * (loglik - drop1_logliks[0]))
    assert smaller.add1("~ . + a", data=frame)["AIC"].iloc[1] == pytest.approx(fit.aic)
    assert {"a", "c"} <= set(step(fit, trace=False).terms)
    assert len(fit.augment()) == len(fit.augment(frame)) == len(frame)


@parametrize_likelihoods
def test_selection_is_exact(likelihood, data, tmp_path):
    name, frame = likelihood.name, data[likelihood.name]
    sel = cmc(FORMULA, **build_arguments(likelihood, data))
    fits = {t: fit_reference(name, frame, t) for t in list_subsets(TERMS)}
    best = [max((t for t in fits if len(t) == k), key=lambda t: fits[t][0]) for k in range(5)]
    loglik, q = np.array([(fits[t][0], len(fits[t][1])) for t in best]).T
    n, df = {"exponential": (120, 5), "three-way": (120, 9), "matched": (60, 4)}[name]
    assert sel.ml_set["terms"].tolist() == best and sel.ml_set["proven"].all()
    assert (sel.nobs, sel.df) == (n, df)
    assert_allclose(sel.ml_set["bic"], q * np.log(n) - 2 * loglik, 1e-8)
    assert sel.model.terms == best[np.argmax(2 * (loglik[-1] - loglik) <= stats.chi2.isf(0.5, df))]
    assert {"a", "c"} <= set(sel.select(CMC(0.9, region="wald")).terms)
    assert "Every row below is proven best" in str(sel.summary())
    assert f" {name} model, using" in sel.methods()
    page = sel.report(tmp_path / "page.html", plots=False).read_text("utf-8")
    assert "Coefficient (95% CI)" in page and "(no interval)" not in page

    average = sel.average("aic")
    weights = special.softmax([loglik - len(coef) for loglik, coef, _ in fits.values()])
    # In every model that contains d, its coefficient is the last.
    d_coefficients = [coef[-1] if "d" in terms else 0 for terms, (_, coef, _) in fits.items()]
    assert average.coef.iloc[-1] == pytest.approx(weights @ d_coefficients, rel=1e-4)


@parametrize_likelihoods
def test_bootstrap_and_holdout_support_user_defined_likelihoods(likelihood, data):
    sel = cmc(FORMULA, **build_arguments(likelihood, data), criteria="bic", holdout=0.3, seed=1)
    assert sel.nobs + sel.model.nobs == (60 if isinstance(likelihood, MatchedPairs) else 120)
    result = sel.bootstrap(8, seed=1, criteria="aic", n_jobs=1)
    assert result.terms.loc["a", "AIC"] > 0.8 and not result.trouble.any(axis=None)
    assert ("of the groups" in str(result)) == isinstance(likelihood, MatchedPairs)


def test_cross_validation_splits_by_group(data):
    frame = data["matched"]
    sel = cmc(FORMULA, **build_arguments(MatchedPairs(), data), keep=TERMS, criteria="aic")
    result = sel.cross_validate(3, seed=1, n_jobs=1)
    assert (result.assignment.groupby(frame["pair"]).nunique() == 1).all()
    validation, training = frame[result.assignment == 0], frame[result.assignment != 0]
    model = ConditionalLogit(validation["y"], validation[list(TERMS)], groups=validation["pair"])
    deviance = -2 * model.loglike(fit_reference("matched", training, TERMS)[1])
    assert result.folds["deviance"].iloc[0] == pytest.approx(deviance, rel=1e-5)
    with pytest.raises(CmcError, match="rows of a group to one fold"):
        sel.cross_validate(np.arange(120) % 3)


def test_custom_options_predictions_and_extensions_are_supported(data):
    frame = data["three-way"]
    fit = glm("y ~ a", frame, ThreeWay(), levels="LMH")
    assert fit.update(". ~ . + b").tidy()["y_level"].tolist() == list("MMMHHH")
    probabilities = sm.MNLogit(frame["y"], sm.add_constant(frame["a"])).fit(disp=False).predict()
    assert_allclose(fit.predict(frame)[list("LMH")], probabilities, 1e-6)
    assert glm("y ~ a", **build_arguments(MatchedPairs(), data)).n_pairs() == 60
    assert not hasattr(fit, "n_pairs")


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.residuals(),
        lambda fit: fit.plot(),
        lambda fit: fit.n_pairs(),
        lambda fit: fit.to_statsmodels(),
        lambda fit: fit.predict(times=3),
        lambda fit: fit.update(link="log"),
        lambda fit: fit.update(ties="efron"),
        lambda fit: simulate((20, 2), [1, 0], fit.family),
    ],
)
def test_unsupported_methods_raise_cmc_error(call, data):
    with pytest.raises(CmcError, match="exponential model"):
        call(glm("y ~ a", data["exponential"], Exponential()))
