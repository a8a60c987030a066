"""Columns that are collinear up to rounding error, and ill-conditioned full-rank designs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.refits import refit_subsets

from cmcformula import cmc, glm, lm
from cmcformula.errors import AliasingWarning

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

# Values are (formula template, family, options).
MODELS = {
    "gaussian": ("y ~ {}", "gaussian", {}),
    "no_intercept": ("y ~ 0 + {}", "gaussian", {}),
    "clustered": ("y ~ {}", "gaussian", {"cluster": "g"}),
    "cox": ("Surv(time, event) ~ {}", "cox", {}),
    "stratified_cox": ("Surv(time, event) ~ {} + strata(g)", "cox", {}),
    "clogit": ("event ~ {} + strata(g)", "clogit", {}),
    "ordinal": ("grade ~ {}", "ordinal", {}),
    "multinomial": ("grade ~ {}", "multinomial", {}),
    "lmer": ("y ~ {} + (1 | g)", "gaussian", {}),
    "glmer": ("event ~ {} + (1 | g)", "binomial", {}),
}


def round_to_float32(values):
    return values.astype(np.float32).astype(float)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 160))
    g = np.arange(160) % 40
    y = a + b / 2 + rng.normal(size=40)[g] + rng.normal(size=160)
    columns = {"a": a, "b": b, "c": c, "g": g, "y": y, "copy": round_to_float32(3 * a)}
    columns |= {"time": rng.exponential(np.exp(-y / 2)), "grade": np.digitize(y, [-1, 1])}
    return pd.DataFrame(columns).assign(event=y + rng.logistic(size=160) > 0)


@pytest.mark.parametrize("name", MODELS)
def test_fit_and_search_treat_a_rounded_copy_as_exact(data, name):
    template, family, options = MODELS[name]
    formula, exact = template.format("a + b + copy"), data.assign(copy=3 * data.a)
    actual, expected = (glm(formula, frame, family, **options) for frame in (data, exact))
    assert actual.coef.isna().any()
    assert_allclose(actual.coef, expected.coef, rtol=1e-5)
    actual, expected = (cmc(formula, frame, family, **options).ml_set for frame in (data, exact))
    assert actual.proven.all()
    assert actual.terms.tolist() == expected.terms.tolist()
    assert actual.n_models.tolist() == expected.n_models.tolist()
    assert_allclose(actual.lr, expected.lr, atol=1e-4)


def test_ml_set_matches_refits_with_multiple_dependencies(data):
    data["total"] = round_to_float32(100 - data.a - data.b)
    data["double"] = 2 * data["copy"]
    names = ["a", "total", "c", "copy", "b", "double"]
    table = cmc(f"y ~ {' + '.join(names)}", data).ml_set
    fits = refit_subsets(lm, "y ~ 1", names, data).values()
    by_size = pd.Series([fit.deviance for fit in fits]).groupby([fit.size for fit in fits])
    assert table.n_models.tolist() == by_size.size().tolist()
    assert_allclose(table.deviance, by_size.min(), rtol=1e-6)


def test_rounded_copy_is_aliased_with_absorbed_factor(data):
    selection = cmc("y ~ factor(g) + a + copy", data, keep=["factor(g)"])
    assert selection.ml_set.index.tolist() == [39, 40]
    assert np.isnan(selection.full.coef["copy"])


def test_a_copy_is_aliased_in_a_wide_design():
    x = np.random.default_rng(1).normal(size=(12, 20))
    x[:, 19] = round_to_float32(x[:, 0])
    data = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] + 1e8 * (x[:, 19] - x[:, 0]))
    selection = cmc("y ~ .", data, max_size=2)
    assert selection.select(size=2).size == 2


def test_add1_gives_a_copy_no_degrees_of_freedom(data):
    assert lm("y ~ a", data).add1("~ . + copy").loc["copy", "Df"] == 0


def test_model_matrix_contains_original_values(data):
    assert lm("y ~ a + copy", data).model_matrix()["copy"].equals(data["copy"])


def test_non_gaussian_glm_retains_rounded_copy_and_warns(data):
    with pytest.warns(AliasingWarning, match="Nearly aliased columns: copy"):
        assert glm("event ~ a + copy", data, "binomial").size == 2


@pytest.mark.parametrize("name", ["gaussian", "cox", "ordinal"])
def test_ill_conditioned_designs_keep_their_rank(data, name):
    template, family, _ = MODELS[name]
    year, start = 1900 + 5 * data.a, np.round(1.7e9 + 3e7 * data.a)
    is_first = data.index == 0
    designs = [
        {f"x{power}": year**power for power in range(1, 5)},
        {f"x{power}": round_to_float32(year) ** power for power in range(1, 4)},
        {"start": start, "end": start + np.round(60 * data.b)},
        {"timestamp": 1.7e9 + 10 * data.a, "x": data.b},
        {"x1": data.a.mask(is_first, 999999999), "x2": data.b.mask(is_first, 999999999)},
    ]
    for columns in designs:
        fit = glm(template.format(" + ".join(columns)), data.assign(**columns), family)
        assert fit.size == len(columns), list(columns)
