"""cmc(fit) gives the selection of the call that made the fit."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.survey_data import load_survey_data

from cmcformula import CmcError, clogit, cmc, coxph, glm, glmer, lm, lmer, multinom, polr

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
DATA = load_survey_data()[:400].assign(
    g=lambda data: data["id"] % 40, k=lambda data: data["id"] % 3
)
RIGHT = "x + gender + urban"
SURVEY = {"survey_weights": "weight", "survey_strata": "urban", "cluster": "g"}
CALLS = {
    "lm": (
        lm,
        f"time ~ {RIGHT}",
        "gaussian",
        {"weights": DATA["weight"].to_numpy(), "subset": "id > 500"},
    ),
    "glm": (
        glm,
        f"score ~ {RIGHT}",
        "quasipoisson",
        {"offset": "log(time)", "contrasts": {"urban": "contr.sum"}},
    ),
    "counts": (glm, f"opposed ~ {RIGHT}", "binomial", {"link": "probit", "freq_weights": "k"}),
    "negative binomial": (glm, f"time ~ {RIGHT}", "negative_binomial", {"robust": True}),
    "survey": (glm, f"opposed ~ {RIGHT}", "binomial", SURVEY | {"subset": "g > 3"}),
    "cox": (
        coxph,
        f"Surv(time, opposed) ~ {RIGHT} + strata(k)",
        "cox",
        {"ties": "breslow", "weights": "1 + k / 9"},
    ),
    "clogit": (clogit, f"opposed ~ {RIGHT} + strata(g)", "clogit", {}),
    "ordinal": (polr, f"score ~ {RIGHT}", "ordinal", {"link": "cloglog", "cluster": "g"}),
    "multinomial": (multinom, f"score ~ {RIGHT}", "multinomial", {"weights": "k"}),
    "lmer": (lmer, f"score ~ {RIGHT} + (1 | province)", "gaussian", {}),
    "glmer": (glmer, "opposed ~ x + gender + (1 | province)", "binomial", {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_fit_gives_the_selection_of_its_call(name):
    function, formula, family, options = CALLS[name]
    fit = function(formula, DATA, *[family] * (function in (glm, glmer)), **options)
    actual = cmc(pickle.loads(pickle.dumps(fit)), keep=["x"], alpha=0.9)
    expected = cmc(formula, DATA, family, keep=["x"], alpha=0.9, **options)
    assert list(actual.selections["terms"]) == list(expected.selections["terms"])
    assert_allclose(actual.ml_set["lr"], expected.ml_set["lr"], atol=1e-8)
    assert actual.full.coef.index.equals(fit.coef.index)
    assert_allclose(actual.full.vcov, expected.full.vcov, atol=1e-10)


def test_pooled_fit_gives_the_pooled_selection():
    rng = np.random.default_rng(0)
    frames = [
        DATA.assign(x=np.where(DATA["x"].isna(), rng.integers(0, 7, 400), DATA["x"]))
        for _ in range(5)
    ]
    actual = cmc(polr(f"score ~ {RIGHT}", frames, **SURVEY))
    assert_allclose(
        actual.ml_set["lr"], cmc(f"score ~ {RIGHT}", frames, "ordinal", **SURVEY).ml_set["lr"]
    )


def test_selected_fit_keeps_its_rows_and_is_noted():
    first = cmc(f"opposed ~ score + {RIGHT}", DATA, "binomial")
    second = cmc(first.select(size=1))
    assert second.nobs == first.nobs < len(DATA)
    assert "earlier selection" in str(second.summary())
    assert "earlier selection" not in str(cmc(first.full).summary())


@pytest.mark.parametrize(
    "options",
    [{"data": DATA}, {"family": "gaussian"}, {"cluster": "g"}, {"robust": False}, {"m": 20}],
)
def test_model_arguments_with_a_fit_raise_cmc_error(options):
    with pytest.raises(CmcError, match=f"{next(iter(options))}.*update"):
        cmc(lm("time ~ x", DATA), **options)


def test_formula_without_data_raises_cmc_error():
    with pytest.raises(CmcError, match="data must be"):
        cmc("time ~ x")
