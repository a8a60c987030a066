"""Effects equal the model's predictions, and effect plots display those values."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from cmcformula import CmcError, CmcWarning, cmc, coxph, glm, lm, lmer

SPECIAL_LABEL = r"_$\oops$ <b>"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame(rng.normal(size=(201, 3)), columns=["x", "z", "w"])
    frame["g"] = rng.choice(["a", "b", SPECIAL_LABEL], 201, p=[0.2, 0.6, 0.2])
    frame["code"], frame["flag"] = rng.integers(0, 9, 201) ** 2, rng.random(201) < 0.3
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(999, size=201), "D")
    frame["t"] = rng.uniform(1, 2, 201)
    return frame.assign(y=rng.poisson(frame.t * np.exp(0.4 * frame.x)))


def build_effect_rows(table):
    return table.index.to_frame(index=False).assign(**table.attrs["held"])


def draw_effects(fit, **options):
    axes = fit.plot("effects", ax=Figure(), **options)
    axes[0].figure.draw_without_rendering()
    return axes


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_confidence_bands_match_statsmodels(data, family):
    data = data.assign(y=data.y if family == "poisson" else data.y > 1)
    table = glm("y ~ x + I(x^2) + z + g", data, family).effects(level=0.9)["x"]
    assert table.attrs["held"] == {"z": data.z.median(), "g": "b"}
    assert (table.index[0], table.index[-1]) == (data.x.min(), data.x.max())

    def build_matrix(d):
        return np.column_stack([d.x**0, d.x, d.x**2, d.z, d.g == "a", d.g == "b"])

    kind = getattr(sm.families, family.title())()
    reference = sm.GLM(data.y.astype(float), build_matrix(data), kind).fit(tol=1e-13)
    expected = reference.get_prediction(build_matrix(build_effect_rows(table))).summary_frame(
        alpha=0.1
    )
    assert_allclose(table, expected[["mean", "mean_ci_lower", "mean_ci_upper"]], rtol=1e-4)


def test_least_squares_bands_use_t(data):
    table = lm("y ~ x", data).effects()["x"]
    reference = sm.OLS(data.y, sm.add_constant(data.x.to_numpy())).fit()
    expected = reference.get_prediction(sm.add_constant(table.index.to_numpy())).conf_int()
    assert_allclose(table[["conf_low", "conf_high"]], expected)


@pytest.mark.parametrize(
    ("rhs", "names", "panel_count"),
    [
        ("ns(x, 3) * g + z + offset(log(t))", ["z", "x:g"], 2),
        ("x * z * flag", ["x:z:flag"], 2),
        ("flag * g + I(x * z) + day", ["x:z", "day", "flag:g"], 3),
        ("factor(code) + cut(x, 3) + log(t) + offset(t)", ["code", "x", "t"], 3),
        ("I(x + z + w + t + code)", ["x", "z", "w", "t", "code"], 5),
    ],
)
def test_effects_match_predictions_and_group_interacting_variables(data, rhs, names, panel_count):
    fit = glm(f"y ~ {rhs}", data, "quasipoisson")
    tables = fit.effects()
    assert list(tables) == names
    for table in tables.values():
        assert_allclose(
            table["fit"], fit.predict(build_effect_rows(table), "response"), equal_nan=False
        )
        assert (table.conf_low < table.fit).all() and (table.fit < table.conf_high).all()
    assert len(draw_effects(fit)) == panel_count


def test_the_plot_has_a_line_and_band_for_each_level_and_a_rug(data):
    fit = glm("y ~ x * g", data, "poisson")
    [ax], table = draw_effects(fit), fit.effects()["x:g"]
    *lines, rug = ax.lines
    assert_allclose(np.transpose([line.get_ydata() for line in lines]).ravel(), table["fit"])
    assert len(ax.collections) == 3 and set(rug.get_xdata()) == set(data.x)
    assert ax.get_legend().texts[0].get_text().replace(r"\$", "$") == SPECIAL_LABEL


def test_terms_argument_selects_effects_and_x_axis(data):
    fit = lm("y ~ x * z + poly(w, 2) + g", data)
    assert list(fit.effects(["z", "poly(w,2)"])) == ["z:x", "w"]
    axes = Figure().subplots(1, 2)
    assert list(fit.plot("effects", terms=["g", "x:z"], ax=axes)) == list(axes)
    for call, message in (
        (lambda: fit.effects("gg"), "did you mean 'g'"),
        (lambda: fit.effects([]), "empty"),
        (lambda: fit.plot("effects", ax=axes), "need 3 Axes"),
        (lambda: fit.plot(terms="x"), "applies only to"),
        (lm("y ~ 1", data).effects, "no terms"),
    ):
        with pytest.raises(CmcError, match=message):
            call()


def test_non_estimable_effects_are_nan(data):
    with pytest.warns(CmcWarning, match="Aliased"):
        cells = lm("y ~ g * flag", data[(data.g != "a") | ~data.flag])
        total = lm("y ~ x + z + total + w", data.assign(total=data.x + data.z))
    fit = cells.effects()["g:flag"]["fit"]
    assert list(fit.index[fit.isna()]) == [("a", True)]
    assert total.effects()["w"].notna().all(axis=None)
    assert total.effects()["total"]["fit"].isna().mean() > 0.98
    assert len(draw_effects(total)) == 4


def test_ranges_and_reference_values_use_only_weighted_subset_rows(data):
    weights = (data.x < 1) * (1 + 9 * (data.g == "a"))
    table = lm("y ~ x + g", data, weights=weights, subset="x > -1").effects()["x"]
    assert -1 < table.index.min() < table.index.max() < 1 and table.attrs["held"] == {"g": "a"}


def test_confidence_band_is_clipped_to_link_domain(data):
    table = glm("t ~ poly(x, 6)", data.head(12), "Gamma").effects()["x"]
    valid = table[table.fit > 0]
    assert (valid.conf_low > 0).all() and np.isinf(valid.conf_high).any()


def test_effects_support_addna_array_offsets_and_random_effects(data):
    incomplete = data.assign(g=data.g.mask(data.flag))
    table = lm("y ~ addNA(g)", incomplete, offset=np.full(201, 5.0)).effects()["g"]
    assert table["fit"].iloc[-1] == pytest.approx(data.y[data.flag].mean())
    mixed = lmer("y + code ~ x + (1 | code)", data)
    table = mixed.effects()["x"]
    assert_allclose(table["fit"], mixed.predict(build_effect_rows(table), random=False))


def test_excess_levels_and_panels_are_truncated_with_a_note(data):
    rng = np.random.default_rng(0)
    wide = (
        pd.DataFrame(rng.normal(size=(201, 30))).add_prefix("v").assign(y=lambda d: d.v29 + data.y)
    )
    axes = lm("y ~ .", wide).plot("effects", ax=Figure())
    assert len(axes) == 24 and axes[-1].get_xlabel() == "v29"
    assert "24 of 30" in axes[0].figure.get_suptitle()
    [ax] = draw_effects(lm("y ~ x * factor(code)", data))
    assert "6 commonest of 9" in ax.get_legend().get_title().get_text()


def test_report_explains_missing_effect_plots(data, tmp_path):
    selection = cmc("y ~ own", data, "poisson", functions={"own": data.x})
    assert (
        "no effect plots: own uses no column" in selection.report(tmp_path / "r.html").read_text()
    )


def test_cox_effects_are_hazard_ratios_to_reference_row(data):
    fit = coxph("Surv(t, y > 0) ~ x + z + strata(flag)", data)
    table, error = fit.effects()["x"], fit.vcov.loc["x", "x"] ** 0.5
    distance = table.index.to_numpy() - data.x.median()
    log_ratios, margin = fit.coef["x"] * distance, 1.959964 * error * np.abs(distance)
    assert_allclose(
        table.T, np.exp([log_ratios, log_ratios - margin, log_ratios + margin]), rtol=1e-6
    )
    assert draw_effects(fit)[0].get_yscale() == "log"


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_two_category_bands_match_logistic_regression(data, family):
    table = glm("as.integer(y > 1) ~ x + z", data, family).effects()["x"].xs("1", level=1)
    assert_allclose(table, glm("y > 1 ~ x + z", data, "binomial").effects()["x"], rtol=1e-4)


def test_reorder_key_column_has_no_effect_table(data):
    effects = lm("y ~ reorder(g, y)", data).effects()
    assert list(effects) == ["g"]
    assert effects["g"]["fit"].to_dict() == pytest.approx(data.groupby("g")["y"].mean().to_dict())


def test_every_form_of_exposure_is_held_at_one_unit(data):
    data = data.assign(log_t=np.log(data.t))
    fit = glm("y ~ g + offset(log(t))", data, "poisson")
    expected = data.groupby("g").y.sum() / data.groupby("g").t.sum()
    assert fit.effects()["g"].attrs["held"] == {"t": 1}
    for rhs, options, at in [
        ("g + offset(log(t))", {}, {"t": 10}),
        ("g + offset(log_t)", {}, {"log_t": np.log(10)}),
        ("g + offset(log(t / 1))", {}, {"t": 10}),
        ("g", {"offset": "log(t)"}, {"t": 10}),
        ("g", {"offset": data.log_t.to_numpy()}, {"offset": np.log(10)}),
        ("g", {"exposure": "t"}, {"t": 10}),
        ("g", {"exposure": data.t.to_numpy()}, {"exposure": 10}),
    ]:
        fit = glm(f"y ~ {rhs}", data, "poisson", **options)
        rates = fit.effects()["g"]["fit"]
        assert_allclose(rates, expected[rates.index], 1e-6)
        assert_allclose(fit.effects(at=at)["g"]["fit"], 10 * rates)


def test_an_exposure_that_is_also_a_term_gives_rates(data):
    fit = glm("y ~ log(t)", data, "poisson", exposure="t")
    table = fit.effects()["t"]
    assert_allclose(table["fit"], fit.predict({"t": table.index}, "response") / table.index)


def test_chosen_values_fix_a_column_or_replace_its_grid(data):
    fit = glm("y ~ x * g + z + w", data, "poisson")
    tables = fit.effects(at={"x": [-1, 0, 2], "z": 3})
    assert set(tables["g:x"].index.get_level_values("x")) == {-1, 0, 2}
    assert tables["w"].attrs["held"]["z"] == 3 and len(tables["z"]) > 50
    [added] = fit.effects("w", at={"z": [0, 1], "g": "a"}).values()
    assert added.index.names == ["w", "z"] and added.attrs["held"]["g"] == "a"
    for table in (*tables.values(), added):
        assert_allclose(table["fit"], fit.predict(build_effect_rows(table), "response"))
    with pytest.raises(CmcError, match="at names 't'"):
        fit.effects(at={"t": 1})


def test_the_plot_states_the_held_values(data):
    fit, options = glm("y ~ x + g", data, "poisson", exposure="t"), {"terms": "x", "at": {"g": "a"}}
    figure = fit.plot("effects", ax=Figure(), **options)[0].figure
    [ax] = fit.plot("effects", ax=Figure().subplots(), **options)
    assert "Held at g = a, t = 1." in figure.get_suptitle()
    assert [text.get_text() for text in ax.texts] == ["Held at g = a, t = 1."]
