"""Plots display the results' values, and the HTML report embeds every plot."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats

from cmcformula import CMC, EBIC, CmcError, CmcWarning, __version__, cmc, glm
from cmcformula.report.plots.selection import plot_term_map

SPECIAL_LABEL = r"$\oops$ <b>|_%"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(150, 5)), columns=["a", "b", "c", "d", "e"])
    frame["g"] = rng.choice(["#first", SPECIAL_LABEL], 150)
    eta = frame.a + 0.5 * frame.b + 0.3 * frame.c + 1.5 * (frame.g == SPECIAL_LABEL)
    return frame.assign(y=rng.binomial(1, 1 / (1 + np.exp(-eta)))).rename(columns={"a": "$a^$<i>"})


@pytest.fixture(scope="module")
def selection(data):
    return cmc("y ~ .", data, "binomial")


def draw_plot(result, *kind, **options):
    ax = Figure().subplots()
    assert result.plot(*kind, ax=ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def get_row_labels(ax):
    return [label.get_text().replace(r"\$", "$") for label in ax.get_yticklabels()]


def test_default_plot_shows_lr_cutoffs_and_selected_sizes(selection):
    curve, *others = draw_plot(selection).lines
    np.testing.assert_array_equal(curve.get_ydata(), selection.ml_set.lr)
    cutoffs = [line.get_ydata()[0] for line in others[:3]]
    np.testing.assert_allclose(cutoffs, stats.chi2.isf([0.1, 0.5, 0.9], 7))
    for label, size in selection.selections["size"].items():
        [marker] = [line for line in others[3:] if line.get_xdata()[0] == size]
        assert label in marker.get_label()


def test_the_map_shades_each_models_terms(selection):
    ax = draw_plot(selection, "map")
    shades = pd.DataFrame(ax.collections[0].get_array(), get_row_labels(ax))
    for size, terms in selection.ml_set.terms.items():
        assert set(shades.index[shades[size] > 0]) == set(terms)
    assert shades.max().idxmax() == selection.model.size


def test_the_alpha_path_agrees_with_select(selection):
    ax = draw_plot(selection, "alpha")
    assert sum(bar.get_width() for bar in ax.patches) > 0.995
    for bar, name in zip(ax.patches, get_row_labels(ax), strict=True):
        assert name.endswith(f"[{selection.select(CMC(bar.get_center()[0])).size}]")


def test_criterion_curves_are_differences_from_the_minimum(selection):
    curves = {line.get_label(): line.get_ydata() for line in draw_plot(selection, "criteria").lines}
    bic = selection.ml_set.bic
    np.testing.assert_allclose(curves[f"BIC: size {bic.idxmin()}"], bic - bic.min(), atol=1e-9)


@pytest.mark.parametrize("suffix", ["", " after selection"])
def test_coefficients_are_odds_ratios_with_the_results_intervals(selection, suffix):
    result, fit = selection if suffix else selection.model, selection.model
    ax = draw_plot(result, "coefficients")
    assert (ax.get_xlabel(), ax.get_xscale()) == (f"Odds ratio, with 95% interval{suffix}", "log")
    assert get_row_labels(ax) == list(fit.coef.index[1:])
    limits = [segment[:, 0] for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(limits, np.exp(result.confint()[1:]))
    assert draw_plot(fit, "coefficients", exponentiate=False).get_xscale() == "linear"


def test_aliased_and_separated_coefficients_do_not_distort_axis_limits(data):
    with pytest.warns(CmcWarning):
        fit = glm("y ~ b + I(2 * b) + I(y == 1 & c > 1)", data, "binomial")
    ax = draw_plot(fit, "coefficients")
    assert "I(2 * b) (aliased)" in get_row_labels(ax)
    assert ax.get_xlim()[1] < 1e3
    assert ">" in [line.get_marker() for line in ax.lines]


@pytest.mark.parametrize("family", ["binomial", "quasibinomial"])
def test_diagnostics_match_statsmodels(data, family):
    axes, fit = Figure().subplots(2, 2), glm("y ~ b + c", data, family)
    residuals, quantiles, _, leverage = fit.plot(ax=axes).flat
    x = sm.add_constant(data[["b", "c"]])
    reference = sm.GLM(data.y, x, sm.families.Binomial()).fit(tol=1e-12)
    influence = reference.get_influence()
    hat, scale = influence.hat_matrix_diag, np.sqrt(fit.dispersion)
    raw, standardized = reference.resid_pearson, reference.resid_deviance / scale / np.sqrt(1 - hat)
    if family == "binomial":
        raw = standardized = fit.residuals("quantile", seed=0)
    expected = {
        residuals: (x @ reference.params, raw),
        quantiles: (stats.norm.ppf((np.arange(150) + 0.5) / 150), np.sort(standardized)),
        leverage: (hat, influence.resid_studentized / scale),
    }
    for ax, points in expected.items():
        # R's leverages use the weights of the penultimate iteration.
        np.testing.assert_allclose(ax.lines[0].get_data(), points, atol=1e-4)
    most_influential = np.argsort(-np.asarray(influence.cooks_distance[0]))[:3]
    assert {text.get_text() for text in leverage.texts} == set(map(str, most_influential))
    with pytest.raises(CmcError, match="need 4 Axes"):
        glm("y ~ b", data, "binomial").plot(ax=axes[0, 0])


def test_resampling_plots_match_result_tables(selection):
    bootstrap = selection.bootstrap(6, seed=0)
    ax = draw_plot(bootstrap, "bic")
    bars = {get_row_labels(ax)[round(bar.get_center()[1])]: bar.get_width() for bar in ax.patches}
    assert bars == bootstrap.terms.BIC.to_dict()
    validation = selection.cross_validate(3, seed=0)
    assert list(draw_plot(validation).lines[0].get_xdata()) == sorted(validation.scores.deviance)


def test_report_is_self_contained_and_escapes_names(selection, tmp_path):
    extras = {
        "bootstrap": selection.bootstrap(4, seed=0),
        "cross_validation": selection.cross_validate(3, seed=0),
    }
    page = selection.report(tmp_path / "r.html", title="<u>&", **extras).read_text("utf-8")
    assert page.count('src="data:image/png;base64,') == 10
    assert not re.search(r'<(script|link|u|b|i)\b|(src|href)="(?!data:|#)', page)
    assert r"$\oops$ &lt;b&gt;|_%" in page
    assert "We modelled y" in page


def test_only_plots_require_matplotlib(selection, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "<img" not in selection.report(tmp_path / "r.html", plots=False).read_text("utf-8")
    for kind in ("ml_set", "map", "alpha", "criteria", "coefficients", "diagnostics"):
        with pytest.raises(CmcError, match="pip install matplotlib"):
            selection.plot(kind)


def test_methods_paragraph_reports_selection_settings(data, selection):
    text = selection.methods()
    assert f"at most {stats.chi2.median(7):.2f}, the 0.5 quantile" in text
    assert "64 admissible models" in text
    assert "intervals and p-values account for the selection" in text
    split = cmc("y ~ b + c", data, "binomial", holdout=0.4, seed=1, keep=["c"]).methods()
    assert "We set 60 of them aside at random, and selected the model on the other 90." in split
    assert "keep c in every model" in split
    assert "do not account" not in split
    options = {"weights": np.full(150, 2), "offset": "e / 2", "subset": "d > -1"}
    text = cmc("y ~ 0 + b + offset(abs(c))", data, "binomial", **options).methods()
    count = sum(data.d > -1)
    assert f"using {count} observations (total weight {2 * count}) from the subset d > -1." in text
    assert "no intercept, the offset abs(c), the offset e/2 and a given prior weight." in text


def test_undefined_cmc_plots_deviance_and_rejects_alpha_plot():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 15))).add_prefix("x")
    wide = cmc("x0 ~ .", data, max_size=1)
    assert draw_plot(wide).get_ylabel() == "Deviance"
    assert "was undefined here" in wide.methods() and "EBIC" not in wide.methods()
    assert "We chose among them by minimizing EBIC." in wide.methods("ebic")
    with pytest.raises(CmcError, match="CMC selects no model at any alpha"):
        wide.plot("alpha")


def test_invalid_arguments_raise_cmc_error(selection, tmp_path):
    with pytest.raises(CmcError, match="did you mean 'criteria'"):
        selection.plot("critera")
    with pytest.raises(CmcError, match=r"ends in \.html"):
        selection.report(tmp_path / "report.pdf")
    with pytest.raises(CmcError, match="cannot write"):
        selection.report(tmp_path / "missing" / "r.html", plots=False)
    with pytest.raises(CmcError, match="title must be a string"):
        selection.report(tmp_path / "r.html", title=np.zeros(2))
    with pytest.raises(CmcError, match="need 4 Axes"):
        selection.plot("diagnostics", ax=[1, 2, 3, 4])


def test_bootstrap_plot_uses_requested_criterion(selection):
    result = selection.bootstrap(2, seed=0, criteria=[EBIC(0.5), "ebic"])
    for name in ("ebic", EBIC()):
        assert draw_plot(result, name).get_legend().get_texts()[0].get_text().startswith("EBIC, ")


def test_report_states_event_and_baseline_levels(tmp_path):
    rng = np.random.default_rng(3)
    loans = pd.DataFrame({"assets": rng.normal(size=400) * 1e5})
    loans["home"], loans["job"] = rng.choice(list("abc"), 400), rng.choice(list("pq"), 400)
    loans["status"] = np.where(rng.logistic(size=400) < loans["assets"] / 1e5, "good", "bad")
    terms = ["assets", "home", "job"]
    sel = cmc("status ~ .", loans, "binomial", keep=terms, contrasts={"job": "contr.SAS"})
    for text in (str(sel.summary()), sel.methods()):
        assert "the probability of status being 'good'" in text
    page = sel.report(tmp_path / "loans.html", plots=False).read_text(encoding="utf-8")
    assert re.findall(r">(\w)</td>.*\(reference\)", page) == ["a", "q"]
    cells = re.search(r">assets</td>.*?>([\d.]+) \(([\d.]+), ([\d.]+)\)<", page).groups()
    slopes = [sel.model.coef["assets"], *sel.confint().loc["assets"]]
    np.testing.assert_allclose(np.log(np.array(cells, dtype=float)), slopes, rtol=0.01)


def test_printed_tables_show_every_term():
    names = [f"a_rather_long_name_{j}" for j in range(4)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 4)), columns=names)
    sel = cmc("y ~ .", frame.assign(y=frame.sum(axis=1) + np.sin(np.arange(50))))
    for table in (sel.top(3), sel.ml_set, sel.selections, sel.confidence_set()):
        assert " + ".join(names) in repr(table)
        assert " + ".join(names) in table._repr_html_()
        assert '"dataframe tex2jax_ignore' in table._repr_html_()


@pytest.mark.parametrize("is_listed", [True, False])
def test_reports_describe_requested_criterion(data, tmp_path, is_listed):
    sel = cmc("y ~ b + c + d + e", data, "binomial", criteria=["aic", "hq"] if is_listed else "hq")
    options = {} if is_listed else {"criterion": "aic"}
    text, fit = sel.methods(**options), sel.select("aic")
    page = sel.report(tmp_path / "r.html", **options).read_text("utf-8")
    page = re.sub(r'base64,[^"]*', "", page)
    assert "by minimizing AIC." in text and all(term in text for term in fit.terms)
    assert f"cmcformula {__version__} for" in text
    assert "AIC chooses this model" in page and fit.formula in page
    assert "Coefficients of the AIC model" in page
    assert not re.search("CMC|EBIC", text + page)


def test_methods_paragraph_describes_each_cmc_variant(data):
    sel = cmc("b ~ c + d", data)
    assert f"{150**0.3:.2f}, which is n^0.3." in sel.methods(CMC(gamma=0.3))
    assert "Wald distance" in sel.methods(CMC(region="wald"))
    cutoff = 3 * stats.f.isf(0.1, 3, 147)
    assert f"{cutoff:.2f}, 3 times the 0.9 quantile of the F" in sel.methods(CMC(0.1, region="f"))


@pytest.mark.parametrize("sizes", [range(271), range(1500), [0, 1, 2, 269, 270, 271]])
def test_the_map_is_not_blank_at_many_sizes(sizes):
    terms = [("a", "b")[: 1 + (size % 2)] for size in sizes]
    ml_set = pd.DataFrame({"terms": terms, "proven": True}, sizes)
    ax = plot_term_map(ml_set, [], sizes[len(sizes) // 2], Figure())
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    height = round(ax.transData.transform((0, 0))[1])
    red = np.asarray(canvas.buffer_rgba())[-height, int(ax.bbox.x0) + 3 : int(ax.bbox.x1) - 3, 0]
    assert np.mean(red < 160) > 0.95
    assert red.min() < 80 and 0.48 < np.argmin(red) / len(red) < 0.67
    assert ax.xaxis.get_major_formatter()(3) == str(sizes[3])
