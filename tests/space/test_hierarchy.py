"""The hierarchy depends on the powers of a term's variables, not on how the term is written."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from oracle.constrained import make_model_key
from oracle.enumeration import list_subsets

from cmcformula import CmcError, CmcWarning, cmc, glm

pytestmark = pytest.mark.filterwarnings("ignore:Aliased")

# Maps the exponents of (x, z, g) to equivalent term labels.
SPELLINGS = {
    (1, 0, 0): ["x", "I(x)", "scale(x)", "I(x - 1)"],
    (0, 1, 0): ["z", "I(z/10)"],
    (0, 0, 1): ["g"],
    (2, 0, 0): ["I(x^2)", "I(x * x)", "I(x^2/100)", "I((x - mean(x))^2)", "square(x)"],
    (3, 0, 0): ["I(x^3)", "I(x * x^2)", "I(-x * x * x)", "power(x, 3)"],
    (0, 2, 0): ["I(z^2)", "I(2 * z * z)"],
    (1, 1, 0): ["x:z", "I(x * z)", "I(z * (x + 2))"],
    (2, 1, 0): ["I(x^2):z", "I(x * z * x)", "x:I(x * z)"],
    (2, 2, 0): ["I((x * z)^2)", "I(x^2):I(z^2)"],
    (1, 0, 1): ["g:x"],
    (2, 0, 1): ["g:I(x^2)", "g:I(x * x)"],
    (1, 1, 1): ["g:x:z", "g:I(x * z)"],
}


def build_data(seed=0, n=80):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "y"])
    data["g"] = np.resize(["p", "q"], n)
    data["y"] += data.x**2 * (data.g == "p") + data.x * data.z * rng.normal()
    return data


def is_lower_order(one, other):
    return one != other and all(a <= b for a, b in zip(one, other, strict=True))


def list_model_keys(formula, **options):
    return set(map(make_model_key, cmc(formula, build_data(), **options).models()))


@pytest.mark.parametrize("hierarchy", ["strong", "weak"])
@pytest.mark.parametrize("seed", range(15))
def test_admissible_models_follow_variable_powers(seed, hierarchy):
    rng = np.random.default_rng(seed)
    chosen = [list(SPELLINGS)[i] for i in rng.permutation(len(SPELLINGS))[:7]]
    labels = {powers: str(rng.choice(SPELLINGS[powers])) for powers in chosen}

    def is_admissible(subset, term):
        lower = [other for other in chosen if is_lower_order(other, term)]
        if hierarchy == "strong":
            return set(lower) <= set(subset)
        same_variables = [m for m in lower if np.array_equal(np.sign(m), np.sign(term))]
        spanned = [m for m in lower if "g:" + labels[m] == labels[term]]
        margins = [m for m in lower for i in range(3) if m == (*term[:i], 0, *term[i + 1 :])]
        return {*same_variables, *spanned} <= set(subset) and not (
            margins and set(margins).isdisjoint(subset)
        )

    expected = {
        make_model_key(labels[term] for term in subset)
        for subset in list_subsets(chosen)
        if all(is_admissible(subset, term) for term in subset)
    }
    assert list_model_keys("y ~ " + " + ".join(labels.values()), hierarchy=hierarchy) == expected


@pytest.mark.parametrize(
    ("formula", "seed"),
    list(
        product(
            [
                "y ~ g * (x + I(x^2))",
                "y ~ x + z + I(x * x) + I(x * z) + I(z^2/10) + I(x^2 * z)",
                "y ~ (x + I(x^2)) * (z + I(z * z)) + g",
                "y ~ poly(x, 3) + z + g + x:z + I(x^2):z",
                "y ~ g * poly(x, 2) + z + I((z - 1)^2)",
            ],
            range(3),
        )
    ),
)
def test_ml_set_is_invariant_to_variable_shift(formula, seed):
    data = build_data(seed)
    expected, actual = (
        cmc(formula, d).ml_set for d in (data, data.assign(x=data.x + 10, z=data.z - 3))
    )
    assert expected.terms.tolist() == actual.terms.tolist()
    assert expected.deviance.tolist() == pytest.approx(actual.deviance.tolist(), rel=1e-7)


def test_non_polynomial_functions_are_separate_variables():
    assert len(list_model_keys("y ~ x + z + exp(x) + I(x/z) + I(x^-2) + I((x + z)^2)")) == 64
    assert len(list_model_keys("y ~ x + exp(x) + I(exp(x)^2)")) == 6
    assert len(list_model_keys("y ~ x + z + I(x^2) + I(x * z)", hierarchy="none")) == 16


def test_polynomial_can_be_exclusive_with_its_linear_term():
    assert len(list_model_keys("y ~ x + poly(x, 3)", exclusive=[["x", "poly(x, 3)"]])) == 4


@pytest.mark.parametrize("power", ["x^2", "x**2", "(x)^3", "exp(x)^2", "z:(x^2)"])
def test_power_outside_i_follows_r_and_warns(power):
    with pytest.warns(CmcWarning, match=r"means only .*write I\("):
        fit = glm(f"y ~ {power}", build_data())
    assert fit.size == 1
    with pytest.warns(CmcWarning, match="means only"):
        glm("y ~ 1", build_data()).update(f". ~ . + {power}")


def test_crossing_terms_does_not_warn():
    assert glm("y ~ (x + z)^2", build_data()).size == 3
    assert glm("y ~ x", build_data()).update(". ~ .^2").size == 1


@pytest.mark.parametrize("name", ["offset(exp(z))", "offset( exp(z) )", "exp(z)", "(Intercept)"])
def test_offset_and_intercept_are_accepted_in_keep_and_requires(name):
    formula = "y ~ x + g + offset(exp(z))"
    assert len(list_model_keys(formula, keep=[name, "x"])) == 2
    assert len(list_model_keys(formula, requires={"x": [name]})) == 4
    with pytest.raises(CmcError, match="in every model and is not a term"):
        list_model_keys(formula, exclusive=[["x", name]])
