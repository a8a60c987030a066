"""treatment=, against two ordinary selections that are chained with keep=."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import special
from simulations.treatment_coverage import draw_data, estimate_coverage
from support.every_class import build_every_class_data

from cmcformula import CmcError, cmc, lm
from cmcformula.errors import TimeLimitWarning

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
COVARIATES = "a + b + f + u + v"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    u, v, noise = rng.normal(size=(3, 150))
    return build_every_class_data().assign(
        u=u,
        v=v,
        dose=u + noise,
        treated=np.where(u + noise > 0, "yes", "no"),
        visits=rng.poisson(np.exp(u / 2)),
        arm=pd.cut(u + noise, [-9, -0.5, 0.5, 9], labels=["p", "q", "r"]).astype(str),
        cases=rng.integers(0, 4, 150),
    )


def assert_matches_kept(sel, first, formula, data, treatment, **options):
    assert sel.confounders == first.model.terms and "u" in sel.confounders
    expected = cmc(formula, data, keep=[treatment, *first.model.terms], **options)
    assert_frame_equal(sel.ml_set, expected.ml_set)
    assert_frame_equal(sel.selections, expected.selections)


@pytest.mark.parametrize(
    ("treatment", "family"),
    [
        ("dose", "gaussian"),
        ("treated", "binomial"),
        ("visits", "quasipoisson"),
        ("arm", "multinomial"),
    ],
)
def test_family_suits_the_treatment(data, treatment, family):
    formula = f"y ~ {treatment} * a + {COVARIATES}"
    sel = cmc(formula, data, treatment=treatment)
    first = cmc(f"{treatment} ~ {COVARIATES}", data, family)
    assert_matches_kept(sel, first, formula, data, treatment)
    for text in (" ".join(str(sel.summary()).split()), sel.methods()):
        assert "double selection" in text and family in text
    rows = sel.model.coef.index.str.startswith(treatment) & ~sel.model.coef.index.str.contains(":")
    assert_allclose(sel.confint()[rows], sel.model.confint()[rows])
    assert pickle.loads(pickle.dumps(sel)).confounders == sel.confounders


@pytest.mark.parametrize(
    ("start", "options", "treatment_start", "treatment_options"),
    [
        ("count ~ offset(b) +", {"family": "negative_binomial"}, "", {}),
        ("grade ~", {"family": "ordinal"}, "", {}),
        ("grade ~", {"family": "multinomial"}, "", {}),
        ("y ~ 0 +", {"weights": "time"}, "", {"weights": "time"}),
        ("y ~", {"cluster": "group"}, "", {"cluster": "group"}),
        ("y ~", {"survey_weights": "time"}, "", {"survey_weights": "time"}),
        ("y ~ (1 | group) +", {}, "(1 | group) +", {}),
    ],
)
def test_treatment_model_inherits_the_design(
    data, start, options, treatment_start, treatment_options
):
    formula = f"{start} dose + {COVARIATES}"
    first = cmc(f"dose ~ {treatment_start} {COVARIATES}", data, **treatment_options)
    sel = cmc(formula, data, treatment="dose", **options)
    assert_matches_kept(sel, first, formula, data, "dose", **options)


@pytest.mark.parametrize(
    ("response", "family"), [("Surv(time, event)", "cox"), ("event", "clogit")]
)
def test_treatment_model_conditions_on_strata(data, response, family):
    shifted = data.assign(dose=data.dose + 50 * np.sin(data.group))
    sel = cmc(
        f"{response} ~ dose + {COVARIATES} + strata(group)", shifted, family, treatment="dose"
    )
    first = cmc(f"dose ~ {COVARIATES} + factor(group)", shifted, keep=["factor(group)"])
    assert sel.confounders == first.model.terms[:-1] and "u" in sel.confounders


def test_imputed_treatment_is_pooled_in_both_selections(data):
    rng, formula = np.random.default_rng(0), f"y ~ dose + {COVARIATES}"
    is_missing = data.index < 20
    frames = [data.assign(dose=data.dose.mask(is_missing, rng.normal(size=150))) for _ in range(9)]
    first = cmc(f"dose ~ {COVARIATES}", frames)
    assert_matches_kept(cmc(formula, frames, treatment="dose"), first, formula, frames, "dose")
    incomplete = data.assign(dose=data.dose.mask(is_missing), a=data.a.mask(data.index > 140))
    sel = cmc(formula, incomplete, treatment="dose", na_action="impute", seed=1)
    assert sel.nobs == 150 and sel.bootstrap(2, seed=1).terms.loc["u"].min() == 1


@pytest.mark.parametrize("treatment", ["dose", "treated", "visits"])
def test_frequency_weights_match_repeated_rows(data, treatment):
    formula, options = f"event ~ {treatment} + {COVARIATES}", {"treatment": treatment}
    actual = cmc(formula, data, "binomial", weights="cases", **options)._selector
    expected = cmc(
        formula, data.loc[data.index.repeat(data.cases)], "binomial", **options
    )._selector
    lr, expected_lr = (each.treatment_selector.ml_set.lr for each in (actual, expected))
    assert actual.list_predictors() == expected.list_predictors()
    assert_allclose(lr[len(actual.list_predictors())], expected_lr[len(actual.list_predictors())])


def test_terms_of_the_treatment_cannot_predict_it(data):
    sel = cmc(
        "y ~ dose * u + I(dose^2) + ns(dose, 3) + I(dose > 0) + poly(v, 2):dose",
        data,
        treatment="dose",
    )
    assert sel.confounders == ("u",)


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({"requires": {"u": ["v"]}}, ("u", "v")),
        ({"groups": [["u", "v"]], "keep": ["a"]}, ("a", "u", "v")),
        ({"ordered": [["dose", "v", "u"]]}, ("u", "v")),
        ({"exclusive": [["dose", "u"]]}, ()),
        ({"max_correlation": 0.5}, ()),
        ({"at_most": [(2, ["dose", "u", "v"])], "groups": [["u", "v"]], "criteria": "bic"}, ()),
        ({"max_size": 2, "groups": [["u", "v"]], "criteria": "bic"}, ()),
    ],
)
def test_both_selections_obey_the_constraints(data, constraints, expected):
    sel = cmc("y ~ dose + a + u + v", data, treatment="dose", **constraints)
    assert sel.confounders == expected


def test_separated_treatment_with_robust_errors_uses_least_squares(data):
    separated = data.assign(treated=data.treated.mask(data.f == "p", "no"))
    sel = cmc(f"y ~ treated + {COVARIATES}", separated, cluster="group", treatment="treated")
    assert {"f", "u"} <= set(sel.confounders)


def test_each_fold_repeats_both_selections():
    data, folds = draw_data(np.random.default_rng(2), False, 2), np.arange(300) % 3
    actual = cmc("y ~ .", data, treatment="x", criteria="bic").cross_validate(folds).folds["terms"]
    expected = [cmc("y ~ .", data[folds != k], treatment="x", criteria="bic") for k in range(3)]
    assert list(actual) == [sel.model.terms for sel in expected]
    assert len({sel.confounders for sel in expected}) > 1


def test_unproven_treatment_selection_leaves_nothing_proven():
    rng = np.random.default_rng(2)
    z = rng.normal(size=(100, 36)) + rng.normal(size=(100, 1))
    data = pd.DataFrame(z).add_prefix("z").assign(x=z.sum(axis=1) + 6 * rng.normal(size=100))
    data["y"] = rng.normal(size=100)
    with pytest.warns(TimeLimitWarning):
        sel = cmc("y ~ .", data, treatment="x", time_limit=0)
    assert not sel.ml_set["proven"].any() and not sel.selections["proven"].any()
    assert not sel.top(2, time_limit=0)["proven"].any() and "(not proven best)" in sel.methods()
    assert "No selection is proven" in " ".join(str(sel.summary()).split())
    expected = cmc("y ~ .", data, treatment="x", time_limit=None)
    assert_frame_equal(sel.resume(None).ml_set, expected.ml_set)
    assert_frame_equal(sel.tidy(), expected.tidy())


@pytest.mark.parametrize(
    ("treatment", "message"),
    [
        ("dos", "dose"),
        ("dose:a", "main effect"),
        (["dose", "a"], "one term"),
        ("I(0 * a)", "constant"),
    ],
)
def test_invalid_treatment_raises(data, treatment, message):
    with pytest.raises(CmcError, match=message):
        cmc("y ~ dose * a + I(0 * a)", data, treatment=treatment)


def test_summary_gives_kept_terms_in_the_full_model(data):
    formula = f"y ~ dose + {COVARIATES} + factor(group)"
    summary = cmc(formula, data, keep=["dose", "factor(group)"]).summary()
    [table] = [b for b in summary.blocks if getattr(b, "title", "").startswith("Kept terms")]
    [(name, *cells)], full = table.rows, lm(formula, data)
    expected = [
        full.coef["dose"],
        full.vcov.loc["dose", "dose"] ** 0.5,
        *full.confint().loc["dose"],
    ]
    assert name == "dose"
    assert_allclose(list(map(float, cells)), expected, atol=1e-4)


def test_double_selection_restores_coverage():
    assert estimate_coverage(40, False, 4, "bic", treatment="x") >= 0.9
    assert estimate_coverage(40, False, 4, "bic", keep=["x"]) < 0.7


def test_treatment_in_a_linear_mixed_model_has_a_p_value(data):
    selection = cmc("y ~ a + b + (1 | group)", data, treatment="b")
    row = selection.tidy().set_index("term").loc["b"]
    expected = special.erfc(abs(row["estimate"] / row["std_error"]) / 2**0.5)
    assert_allclose(row["p_value"], expected, atol=0.005)


def test_separated_kept_term_has_no_interval_in_the_full_model(data):
    separated = data.assign(rare=(data["event"] == 0) & (data["group"] < 8))
    selection = cmc("event ~ rare + a", separated, "binomial", keep=["rare"], robust=True)
    table = str(selection.summary()).partition("Kept terms in the full model")[2]
    assert table.splitlines()[2].split()[-2:] == ["NA", "NA"]
