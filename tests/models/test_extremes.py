"""Edge cases: extreme magnitudes, long names, invalid arguments and wide designs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle.enumeration import count_subsets_by_rank

from cmcformula import CmcError, cmc, glm, step
from cmcformula.report.document import Summary, Table


@pytest.fixture
def data():
    rng = np.random.default_rng(1)
    x, z, e = rng.normal(size=(3, 60))
    return pd.DataFrame({"x": x, "z": z, "w": np.exp(z), "y": x + e})


@pytest.mark.parametrize("call", [glm, cmc])
@pytest.mark.parametrize("column", ["x", "y", "w"])
@pytest.mark.parametrize(("scale", "word"), [(1e160, "large"), (1e-170, "small")])
def test_values_whose_squares_overflow_or_underflow_raise(data, call, column, scale, word):
    data[column] *= scale
    with pytest.raises(CmcError, match=rf"{column}\)? is too {word}"):
        call("y ~ z + x", data, weights="w")


def test_overflow_error_names_the_interaction(data):
    with pytest.raises(CmcError, match="x:z is too large"):
        glm("y ~ x * z", data.assign(x=data.x * 1e90, z=data.z * 1e90))


@pytest.mark.parametrize("scale", [1e130, 1e-130])
def test_extreme_valid_scales_do_not_change_test_statistics(data, scale):
    scaled = data.assign(x=data.x * scale)
    assert_allclose(glm("y ~ x + z", scaled).tidy().p_value, glm("y ~ x + z", data).tidy().p_value)
    assert_allclose(cmc("y ~ x + z", scaled).ml_set.lr, cmc("y ~ x + z", data).ml_set.lr)


def test_long_names_respect_line_width(data):
    data = data.rename(columns={"x": "long_" * 25})
    selection = cmc("y ~ .", data)
    for output in (selection.summary(), selection.model.summary(), selection.model.drop1()):
        assert max(map(len, str(output).splitlines())) <= 100


def test_numeric_strings_in_cells_are_printed_verbatim():
    cells = ["0.50000", "007", "1e5"]
    summary = Summary([Table(["a", "b", "c"], [cells], "lrc")])
    for text in (str(summary), summary.to_markdown(), summary.to_latex(), summary.to_html()):
        assert all(cell in text for cell in cells)


@pytest.mark.parametrize("value", ["no", np.ones(2), pd.NA])
def test_flags_and_options_reject_invalid_values(data, value):
    fit = glm("y ~ x", data)
    for call in (
        lambda: fit.predict(se_fit=value),
        lambda: fit.tidy(value),
        lambda: fit.tidy(conf_int=value),
        lambda: fit.anova(test=value),
        lambda: step(fit, trace=value),
        lambda: step(fit, direction=value),
    ):
        with pytest.raises(CmcError, match="must be"):
            call()


def test_wide_designs_are_counted_by_rank():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(8, 12))
    x[:, 1], x[:, 4] = 2 * x[:, 0], x[:, 2] - x[:, 3]
    data = pd.DataFrame(x).add_prefix("x").assign(y=rng.normal(size=8))
    ranks = count_subsets_by_rank(x, max_size=5)
    assert cmc("y ~ .", data, max_size=2).ml_set.n_models.tolist() == [1, ranks[1], ranks[2]]


def test_negative_binomial_average_matches_single_fits(data):
    rng = np.random.default_rng(3)
    data["y"] = rng.negative_binomial(1, 1 / (1 + np.exp(1 + data.x)))
    selection = cmc("y ~ x + z + w", data, "negative_binomial")
    average = selection.average("aic")
    formulas = [" + ".join(["y ~ 1", *terms]) for terms in average.models.terms]
    fits = [glm(formula, data, "negative_binomial") for formula in formulas]
    assert_allclose(average.models.deviance, [fit.deviance for fit in fits], 1e-5)
    slopes = [fit.coef.get("x", 0) for fit in fits]
    assert_allclose(average.coef["x"], average.models.weight @ slopes, 1e-5)


@pytest.mark.parametrize("test", ["F", "Rao"])
def test_anova_reports_nan_for_infeasible_null_model(data, test):
    data = data.assign(y=np.exp(data.y), v=data.x**2 + 1)
    table = glm("y ~ 0 + v + w", data, "Gamma").anova(test=test)
    deviances = [glm(f"y ~ 0 + {rhs}", data, "Gamma").deviance for rhs in ("v", "v + w")]
    assert_allclose(table["Resid. Dev"], [np.nan, *deviances])
    assert table["Resid. Df"].tolist() == [60, 59, 58]


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("magnitude", [20, 28, 45])
def test_outlier_deviance_is_not_clipped(magnitude, side):
    # R clips probabilities at 2e-16, and 1 - p loses precision well before that.
    data = pd.DataFrame({"y": [0.2, 0.6, 0.4, 0.8], "shift": [0, 0, 0, side * magnitude], "n": 5})
    fit = glm("y ~ 1 + offset(shift)", data, "quasibinomial", weights="n")
    y, eta = data["y"], fit.coef.iloc[0] + data["shift"]
    loss = y * (np.logaddexp(0, -eta) + np.log(y)) + (1 - y) * (
        np.logaddexp(0, eta) + np.log(1 - y)
    )
    assert fit.deviance == pytest.approx(10 * loss.sum(), rel=1e-8)


@pytest.mark.parametrize("code", [1e7, 999999999, 1e15, 3.4e38])
@pytest.mark.parametrize(
    "family", ["binomial", "binomial(link='probit')", "poisson", "tweedie(1.9)"]
)
def test_outlier_does_not_cause_premature_convergence(data, family, code):
    data["y"] = (data.y > 0) * 1.0
    row = data.y.idxmin()
    other_rows = data.drop(row)
    for sign, reference_formula in [(-1, "y ~ x + z"), (1, "y ~ z")]:
        # If sign < 0, the row is fitted exactly. If sign > 0, it forces the slope of x to zero.
        data.loc[row, "x"] = sign * code
        fit, expected = glm("y ~ x + z", data, family), glm(reference_formula, other_rows, family)
        tolerance = 1e-6 + 1e3 / code * (sign > 0)
        assert fit.deviance == pytest.approx(expected.deviance, rel=tolerance)
        labels = expected.coef.index
        assert_allclose(fit.coef[labels], expected.coef, atol=1e-3)
        errors = [np.diag(f.vcov.loc[labels, labels]) / f.dispersion for f in (fit, expected)]
        assert_allclose(*errors, 1e-3)
        single_term_fits = [
            glm("y ~ z", data, family),
            glm("y ~ x" if sign < 0 else "y ~ 1", other_rows, family),
        ]
        selection = cmc("y ~ x + z", data, family)
        assert selection.ml_set.proven.all()
        assert selection.ml_set.deviance[1] == pytest.approx(
            min(f.deviance for f in single_term_fits), tolerance
        )


@pytest.mark.parametrize("family", ["binomial", "binomial(cloglog)", "negative_binomial"])
@pytest.mark.parametrize("seed", [1, 4, 7])
def test_raw_year_polynomial_is_not_flagged_as_separation(family, seed):
    rng = np.random.default_rng(seed)
    t, z = np.round(5 * rng.normal(size=80)), rng.normal(size=80)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(t / 8 + z / 2)))
    data = pd.DataFrame({"t": t, "z": z, "y": y if "negative" in family else y > 0})
    formula = "y ~ z + t + I(t^2) + I(t^3) + I(t^4)"
    centred, raw = glm(formula, data, family), glm(formula, data.assign(t=t + 1900), family)
    assert raw.size == centred.size
    assert raw.loglik == pytest.approx(centred.loglik, abs=1e-3)


def compute_min_deviances(selection, data, family):
    fits = [glm(" + ".join(["y ~ 1", *terms]), data, family) for terms in selection.models()]
    return [min(fit.deviance for fit in fits if fit.size == k) for k in selection.ml_set.index]


@pytest.mark.parametrize(
    ("family", "level", "noise"),
    [("Gamma(log)", 1, 1e-5), ("quasibinomial", 1e-10, 0.3), ("quasipoisson", 1e12, 1e-6)],
)
def test_ranking_is_correct_for_tiny_dispersion(data, family, level, noise):
    data["y"] = level * np.exp(noise * data.y)
    selection = cmc("y ~ z + w + x", data, family)
    assert selection.ml_set.proven.all()
    assert selection.ml_set.terms[1] == ("x",)
    assert_allclose(selection.ml_set.deviance, compute_min_deviances(selection, data, family), 1e-4)


@pytest.mark.filterwarnings("ignore:The estimate of theta is infinite")
def test_infinite_theta_matches_poisson_for_large_counts(data):
    data["y"] = np.round(3e9 + 4e4 * data.y)
    ratios = [cmc("y ~ x + z", data, f).ml_set.lr for f in ("negative_binomial", "poisson")]
    assert_allclose(ratios[0][1:], ratios[1][1:], atol=1e-2)
    fits = [glm("y ~ x", data, family) for family in ("negative_binomial", "poisson")]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-2)


def test_large_weights_only_scale_negative_binomial_lr(data):
    data["y"] = np.random.default_rng(4).negative_binomial(1, 1 / (1 + np.exp(1 + data.x)))
    unweighted = cmc("y ~ x + z", data, "negative_binomial").ml_set
    weighted = cmc("y ~ x + z", data, "negative_binomial", freq_weights=np.full(60, 1e9)).ml_set
    assert weighted.proven.all()
    assert_allclose(weighted.lr / 1e9, unweighted.lr, atol=1e-5)


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@pytest.mark.parametrize("family", ["gaussian(inverse)", "inverse.gaussian(log)"])
def test_multimodal_likelihood_selection_matches_glm(family):
    nonmonotone_count = 0
    for seed in (5, 13, 14, 26):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(50, 4))
        x[:, 1] += 0.7 * x[:, 0]
        x[:, 0] = np.exp(1.5 * x[:, 0])
        y = np.sqrt(x[:, 0]) * np.exp(0.4 * x[:, 1]) * rng.gamma(2, 0.5, 50)
        data = pd.DataFrame(x).add_prefix("x").assign(y=y)
        selection = cmc("y ~ .", data, family)
        min_deviances = compute_min_deviances(selection, data, family)
        assert_allclose(selection.ml_set.deviance, min_deviances, 1e-6)
        assert selection.ml_set.proven.all()
        nonmonotone_count += min(min_deviances) < 0.999 * min_deviances[-1]
    assert nonmonotone_count


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
def test_unfinished_nonmonotone_search_has_no_lr_bound():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(60, 14))).add_prefix("x").assign(y=rng.gamma(9, size=60))
    selection = cmc("y ~ .", data, "gaussian(log)", time_limit=0)
    table = selection.ml_set
    assert not selection.selections.proven.any()
    assert len(table[~table.proven]) and np.isneginf(table.lr_bound[~table.proven]).all()
    assert "-Inf" in str(selection.summary())
