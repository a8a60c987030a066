"""A linear term beside its spline or polynomial: absent, linear or curved."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.every_class import build_every_class_data

from cmcformula import CMC, cmc, glm, load

DATA = build_every_class_data().eval("y = y + a**2")
CURVES = {
    "ns(a, 3)": ["ns(a, 3)"],
    "bs(a, df = 4)": ["bs(a, df = 4)"],
    "poly(a, 3)": ["poly(a, 2)", "poly(a, 3)"],
    "poly(a, 2, raw = TRUE)": ["poly(a, 2, raw = TRUE)"],
}
pytestmark = pytest.mark.filterwarnings("error::cmcformula.errors.AliasingWarning")


@pytest.mark.parametrize("curve", CURVES)
def test_models_match_separate_fits(curve):
    sel = cmc(f"y ~ a + b + {curve} + f", DATA)
    choices = product(["", "a", *CURVES[curve]], ["", "b"], ["", "f"])
    fits = [glm(f"y ~ {' + '.join(['1', *filter(None, terms)])}", DATA) for terms in choices]
    expected = {frozenset(fit.terms): fit.aic for fit in fits}
    top = sel.top(100, "aic")
    assert dict(zip(map(frozenset, top["terms"]), top["aic"], strict=True)) == pytest.approx(
        expected
    )
    assert sel.n_models == len(expected) and set(map(frozenset, sel.models())) == set(expected)
    assert list(sel.ml_set["n_models"]) == list(np.bincount([fit.size for fit in fits]))
    assert sel.df == sel.full.rank == fits[-1].rank


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("event ~", {"family": "binomial"}),
        ("Surv(time, event) ~ strata(half) +", {}),
        ("grade ~", {"family": "multinomial"}),
        ("y ~ (1 | group) +", {}),
        ("y ~", {"cluster": "group"}),
        ("y ~", {"data": [DATA, DATA.assign(a=DATA.a.mask(DATA.index < 9, 0))]}),
    ],
)
def test_no_output_has_an_undefined_coefficient(response, options):
    sel = cmc(f"{response} ns(a, 3) + a + b", **{"data": DATA, "keep": ["a"]} | options)
    fits = [sel.full, sel.select(terms=["a", "ns(a, 3)"]), sel.select(CMC(region="wald"))]
    for table in [*(fit.tidy() for fit in fits), sel.tidy(), sel.average().tidy(conditional=True)]:
        assert table["estimate"].notna().all()
    assert sel.n_models == 4 and "NA" not in str(sel.summary())


@pytest.mark.parametrize(
    ("constraints", "expected_count"),
    [
        ({"exclusive": [["a", "ns(a, 3)"]]}, 6),
        ({"exclusive": [["a", "b"]]}, 4),
        ({"exclusive": [["ns(a, 3)", "b"]]}, 5),
        ({"max_terms": 1}, 4),
        ({"at_most": [(1, ["a", "ns(a, 3)", "b"])]}, 4),
        ({"keep": ["a"]}, 4),
        ({"keep": ["ns(a, 3)"]}, 2),
        ({"max_correlation": 0.9}, 6),
    ],
)
def test_constraints_count_a_curve_as_one_term(constraints, expected_count):
    assert cmc("y ~ a + ns(a, 3) + b", DATA, **constraints).n_models == expected_count


def test_linear_and_curved_frequencies_are_disjoint(tmp_path):
    sel = cmc("y ~ a + b + ns(b, 3)", DATA)
    average = sel.average("aic")
    weights, models = average.models["weight"], average.models["terms"]
    for term, importance in average.importance.items():
        assert importance == pytest.approx(weights[[term in terms for terms in models]].sum())
    expected = weights @ np.array([glm(f"y ~ {terms}", DATA).predict(DATA) for terms in models])
    assert_allclose(load(average.save(tmp_path / "average.json")).predict(DATA), expected)
    frequencies = sel.bootstrap(10, seed=1, criteria="aic").terms["AIC"]
    assert frequencies["b"] + frequencies["ns(b, 3)"] <= 1


def test_spline_does_not_span_its_variable_without_an_intercept():
    assert cmc("y ~ 0 + a + ns(a, 3)", DATA).n_models == 4
