"""The saved file, plots, methods paragraph and report of a model average."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from support.every_class import build_every_class_data

from cmcformula import CmcError, cmc, load
from cmcformula.errors import DisclosureWarning

DATA = build_every_class_data()
MEAN = {"type": "response", "se_fit": True}
CASES = {
    "gaussian": ("y ~ a + b * f", {}, [MEAN]),
    "aliased": ("event ~ a + b + I(a + b)", {"family": "binomial"}, [MEAN]),
    "poisson": ("count ~ 0 + a + f + offset(b / 9)", {"family": "poisson"}, [MEAN]),
    "clustered": ("event ~ a + b", {"family": "binomial", "cluster": "group"}, [MEAN]),
    "mixed": ("y ~ a + b + (1 | group)", {}, [{}, {"random": False, "se_fit": True}]),
    "cox": ("Surv(time, event) ~ a + b + I(a + b) + strata(f)", {}, [{"se_fit": True}]),
    "clogit": ("event ~ a + b + strata(group)", {"family": "clogit"}, [{"type": "risk"}]),
    "ordinal": ("grade ~ a + b", {"family": "ordinal"}, [{"type": "probs"}, {"type": "class"}]),
    "multinomial": ("grade ~ a + b", {"family": "multinomial"}, [{"type": "probs"}]),
    "pooled": (
        "y ~ a + b",
        {"data": [DATA, DATA.assign(a=DATA.a.mask(DATA.index < 9, 0))]},
        [MEAN],
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


@pytest.mark.parametrize("name", CASES)
def test_saved_average_predicts_as_the_average_does(name, tmp_path):
    formula, options, calls = CASES[name]
    average = cmc(formula, **{"data": DATA} | options).average("aicc")
    saved = load(path := average.save(tmp_path / "average.json"))
    for call in [{}, *calls]:
        actual, expected = (pd.DataFrame(each.predict(DATA, **call)) for each in (saved, average))
        assert_frame_equal(actual, expected, rtol=1e-9)
    assert_allclose(saved.tidy()[["estimate", "std_error"]].T, [average.coef, average.std_error])
    assert "an average of" in str(saved) and "We averaged by AICc weight" in average.methods()
    text = path.read_text()
    assert not any(
        repr(x) in text for x in DATA[["a", "b", "y", "time"]].to_numpy().ravel().tolist()
    )


def test_each_saved_baseline_hazard_is_coarsened(tmp_path):
    average = cmc("Surv(time, event) ~ a + b", DATA).average()
    options = {"newdata": DATA, "type": "survival", "times": [0.3, 1]}
    exact = load(average.save(tmp_path / "exact.json", data_values=True))
    assert_allclose(exact.predict(**options), average.predict(**options))
    path = average.save(tmp_path / "default.json")
    with pytest.warns(DisclosureWarning):
        assert_allclose(load(path).predict(**options), average.predict(**options), atol=0.06)
    for entry in json.loads(path.read_text())["average"]:
        assert len(entry["model"]["baseline"]["time"]) <= DATA.event.sum() / 5


def test_file_has_fewer_fitted_numbers_than_the_data_have_values(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "average.json"
    data = pd.DataFrame(rng.normal(size=(60, 8))).add_prefix("x").assign(y=rng.poisson(3, 60))
    sel = cmc("y ~ .", data, "poisson")
    with pytest.raises(CmcError, match="Average fewer models"):
        sel.average("aic").save(path)
    average = sel.average("aic", n=100)
    saved = load(average.save(path))
    assert_allclose(saved.predict(data, se_fit=True), average.predict(data, se_fit=True))
    with pytest.warns(DisclosureWarning, match="covariance of each"):
        assert_allclose(saved.predict(data, **MEAN), average.predict(data, **MEAN), rtol=0.1)


def test_rare_level_prevents_saving(tmp_path):
    average = cmc("y ~ a + f", DATA.assign(f=DATA.f.mask(DATA.index == 0, "rare"))).average()
    with pytest.raises(CmcError, match="could be recovered"):
        average.save(tmp_path / "average.json")


def test_plots_and_report_show_the_average(tmp_path):
    sel = cmc("event ~ a + b + f", DATA, "binomial")
    average = sel.average("aicc")
    widths = [bar.get_width() for bar in average.plot(ax=Figure()).patches]
    assert_allclose(widths, average.importance.sort_values(ascending=False))
    total_width = sum(bar.get_width() for bar in average.plot("models", ax=Figure()).patches)
    assert total_width == pytest.approx(average.importance.sum())
    points = average.plot("coefficients", ax=Figure()).lines[1].get_xdata()
    assert_allclose(points, np.exp(average.coef[1:]))
    page = sel.report(tmp_path / "report.html", average=average, plots=False).read_text()
    assert "Best models" in page and "Averaged coefficients" in page and "We averaged" in page
    with pytest.raises(CmcError, match="Average of this selection"):
        cmc("y ~ a", DATA).report(tmp_path / "other.html", average=average)


@pytest.mark.parametrize("terms", ["a + ns(a, 3)", "a + ordered(f)", "a * C(f, sum)"])
def test_ordinal_thresholds_absorb_the_constant_of_a_recoding(terms):
    selection = cmc(f"grade ~ {terms}", DATA, "ordinal")
    average = selection.average("aic")
    fits = [selection.select(terms=list(each)) for each in average.models["terms"]]
    probabilities = [fit.predict(DATA[:5], "probs") for fit in fits]
    expected = np.average(probabilities, axis=0, weights=average.models["weight"])
    assert_allclose(average.predict(DATA[:5], "probs"), expected, atol=1e-7)
