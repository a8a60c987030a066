"""What each attribute of a pooled Fit means, and the lists of frames that are accepted."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support.imputations import make_every_class_frames

from cmcformula import CmcError, CmcWarning, cmc, coxph, glm, lm, lmer, load, step

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.errors.DispersionWarning")

MODELS = {
    "gaussian": ("y ~ ns(a, 3) + f + offset(a / 9)", {}),
    "negative_binomial": ("count ~ poly(a, 2) + f", {"family": "negative_binomial"}),
    "cox": ("Surv(time, event) ~ scale(a) + f + strata(half)", {}),
    "clogit": ("event ~ a + f + strata(group)", {"family": "clogit"}),
    "ordinal": ("grade ~ cut(a, 3) + f", {"family": "ordinal"}),
    "multinomial": ("grade ~ bs(a, 3) + f", {"family": "multinomial"}),
    "mixed": ("y ~ a + f + (1 | group)", {}),
    "cluster": ("event ~ 0 + I(a - mean(a)) + f", {"family": "binomial", "cluster": "group"}),
}
ATTRIBUTES = ("coef", "vcov", "deviance", "null_deviance", "loglik", "dispersion", "nobs", "fitted")


@pytest.fixture(scope="module")
def frames():
    return make_every_class_frames(3)


@pytest.mark.parametrize("name", MODELS)
def test_identical_frames_give_the_ordinary_fit(frames, name):
    formula, options = MODELS[name]
    actual, expected = (glm(formula, data, **options) for data in ([frames[0]] * 2, frames[0]))
    for attribute in ATTRIBUTES:
        assert_allclose(getattr(actual, attribute), getattr(expected, attribute), atol=1e-10)
    assert expected.imputations == ()


@pytest.mark.filterwarnings("ignore::cmcformula.errors.DisclosureWarning")
@pytest.mark.parametrize("name", MODELS)
def test_no_result_depends_on_the_order_of_the_frames(frames, name, tmp_path):
    formula, options = MODELS[name]
    fit, reverse = (glm(formula, data, **options) for data in (frames, frames[::-1]))
    for attribute in ATTRIBUTES:
        assert_allclose(getattr(fit, attribute), getattr(reverse, attribute), atol=1e-7)
    pd.testing.assert_frame_equal(fit.glance(), reverse.glance())
    pd.testing.assert_frame_equal(fit.anova(), reverse.anova())
    pd.testing.assert_frame_equal(fit.effects()["f"], reverse.effects()["f"])
    assert str(fit.summary()) == str(reverse.summary())
    assert_allclose(fit.coef, np.mean([each.coef for each in fit.imputations], axis=0))
    assert fit.deviance == pytest.approx(np.mean([each.deviance for each in fit.imputations]))
    assert np.isnan([fit.aic, fit.bic]).all()

    new = frames[1].iloc[25:45]
    kind = "lp" if name in ("cox", "clogit") else "response"
    saved = load(fit.save(tmp_path / "model.json", data_values=name == "clogit"))
    for model in (reverse, pickle.loads(pickle.dumps(fit)), saved):
        assert_allclose(model.predict(new, kind), fit.predict(new, kind), atol=1e-7)
    pd.testing.assert_frame_equal(saved.tidy(), fit.tidy())
    assert "3 imputations" in " ".join(str(saved.summary()).split())


def test_bases_are_shared_in_updates_and_lower_degrees(frames):
    # The coefficients can be averaged only if each frame's columns are the same function of `a`.
    fit = pickle.loads(pickle.dumps(lm("y ~ a", frames))).update(". ~ ns(a, 2)")
    selected = cmc("y ~ poly(a, 3)", frames).select(size=2)
    for model in (fit, selected, fit.update(". ~ scale(a)", data=frames[:2])):
        matrix = model.model_matrix()
        assert matrix.loc[0].iloc[30:].equals(matrix.loc[1].iloc[30:])
        assert not matrix.loc[0].equals(matrix.loc[1])
    assert selected.terms == ("poly(a, 2)",)


def test_predictions_follow_rubins_rules(frames):
    fit, new = lm("y ~ a + f", frames), frames[0].tail(4)
    tables = [each.predict(new, se_fit=True) for each in fit.imputations]
    means, errors = np.array(tables).T
    variance = (errors**2).mean(axis=1) + (1 + 1 / 3) * means.var(axis=1, ddof=1)
    expected = np.column_stack([means.mean(axis=1), np.sqrt(variance)])
    assert_allclose(fit.predict(new, se_fit=True), expected)
    training = fit.predict(se_fit=True)
    assert_allclose(training.tail(4), expected)
    means, errors = np.array([fit.predict(frame, se_fit=True) for frame in frames]).T
    assert_allclose(training["fit"], means.mean(axis=1))
    assert_allclose(training["se_fit"] ** 2, (errors**2).mean(1) + 4 / 3 * means.var(1, ddof=1))
    assert_allclose(fit.fitted, training["fit"])
    assert fit.sigma**2 == pytest.approx(np.mean([each.sigma**2 for each in fit.imputations]))
    assert fit.f_statistic.p_value == pytest.approx(fit.anova(fit.update(". ~ 1"))["Pr(>F)"][2])


def test_term_test_has_the_coefficients_df_with_few_imputations(frames):
    fit = lm("y ~ a", frames)
    assert_allclose(
        fit.drop1().loc["a", ["Den Df", "Pr(>F)"]], fit.tidy().loc[1, ["df", "p_value"]]
    )


def test_class_specific_attributes_are_pooled(frames):
    fit = lmer("y ~ a + (a | group)", frames)
    variances = np.mean([each.varcorr()["vcov"] for each in fit.imputations], axis=0)
    assert_allclose(fit.varcorr()["vcov"], variances)
    assert fit.varcorr()["sdcor"][2] == pytest.approx(variances[2] / np.sqrt(variances[:2].prod()))
    effects = np.mean([each.ranef()["group"] for each in fit.imputations], axis=0)
    assert_allclose(fit.ranef()["group"], effects)
    assert_allclose(fit.predict({"a": [0], "group": [0]}), fit.coef.iloc[0] + effects[0, 0])
    assert_allclose(fit.fitted, np.mean([fit.predict(frame) for frame in frames], axis=0))
    fit = glm("count ~ a", frames, "negative_binomial")
    assert fit.theta**3 == pytest.approx(np.prod([each.theta for each in fit.imputations]))
    fit = coxph("Surv(time, event) ~ a", frames)
    assert fit.concordance == pytest.approx(np.mean([each.concordance for each in fit.imputations]))
    assert fit.concordance_se > np.mean([each.concordance_se for each in fit.imputations])


def test_diagnostic_plots_name_their_imputation(frames):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    panels = lm("y ~ a", frames).plot(ax=figure.subplots(2, 2))
    assert all("imputation 1 of 3" in ax.get_title("left") for ax in panels.flat)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, _: fit.residuals(), "would shrink"),
        (lambda fit, _: fit.augment(), r"imputations\[i\].augment"),
        (lambda fit, _: fit.to_statsmodels(), "one data set"),
        (lambda fit, _: step(fit), "use cmc"),
        (lambda fit, _: fit.predict(interval="prediction"), "requires newdata"),
        (lambda fit, frames: lm("y ~ 1", frames[0]).anova(fit), "same list of imputations"),
        (lambda fit, frames: fit.anova(lm("y ~ a + b", frames[::-1])), "same frames"),
        (lambda fit, frames: fit.anova(lm("y ~ b + c", frames)), "nested models"),
        (lambda fit, frames: fit.add1("~ . + b", data=frames[0]), "list of 3 frames"),
    ],
)
def test_calls_without_a_pooling_rule_raise_cmc_error(frames, call, message):
    with pytest.raises(CmcError, match=message):
        call(lm("y ~ a", frames), frames)


@pytest.mark.parametrize(
    ("formula", "options", "change", "message"),
    [
        ("y ~ a", {}, lambda d: d.iloc[1:], "have 150 and 149 rows"),
        ("y ~ a", {}, lambda d: d.set_axis(d.index + 150), "different indexes"),
        ("y ~ a", {}, lambda d: d.sample(frac=1, random_state=0, ignore_index=True), "no column"),
        ("y ~ a", {}, lambda d: d.drop(columns="c"), "only one has 'c'"),
        ("y ~ a", {}, lambda d: "frame.csv", r"data\[2\] must be a completed frame"),
        ("y ~ f", {}, lambda d: d.assign(f=d["f"].mask(d.index == 0, "s")), "'s' occurs in only"),
        ("y ~ f", {}, lambda d: d.assign(f=pd.Categorical(d["f"], list("rqp"))), "order differs"),
        ("y ~ half", {}, lambda d: d.astype({"half": "category"}), "a factor in only one"),
        ("y ~ factor(half)", {}, lambda d: d.assign(half=d["half"] * 2), "levels of factor"),
        ("y ~ a", {}, lambda d: d.assign(a=d["a"].mask(d.index < 2)), "incomplete rows.* a"),
        ("y ~ a", {"na_action": "fail"}, lambda d: d.assign(a=np.nan), r"in data\[2\]: there"),
        ("y ~ a", {"subset": "a > 0"}, lambda d: d, r"subset \(a > 0\)"),
        ("y ~ b", {"weights": "exp(a)"}, lambda d: d, "differ in weights"),
        ("y ~ b", {"survey_weights": "exp(a)"}, lambda d: d, "differ in survey_weights"),
        ("y ~ b", {"cluster": "f"}, lambda d: d, "differ in f"),
        ("y ~ b + (1 | f)", {}, lambda d: d, "differ in f"),
        ("Surv(time, event) ~ b + strata(f)", {}, lambda d: d, r"differ in strata\(f\)"),
        ("Surv(exp(a), event) ~ b", {}, lambda d: d, "differ in Surv"),
        ("cbind(count, 1 + (a > 0)) ~ b", {"family": "binomial"}, lambda d: d, "numbers of trials"),
        ("y ~ rank(a)", {}, lambda d: d, "no common definition"),
        ("y ~ b + c", {}, lambda d: d.assign(c=d["b"]), "aliased in some imputations"),
    ],
)
def test_inconsistent_frames_raise_cmc_error(frames, formula, options, change, message):
    for function in (glm, cmc):
        with pytest.raises(CmcError, match=message):
            function(formula, [*frames[:2], change(frames[2])], **options)


def test_list_of_one_frame_raises_cmc_error(frames):
    with pytest.raises(CmcError, match=r"pass data\[0\]"):
        lm("y ~ a", frames[:1])


def test_rows_that_are_incomplete_in_every_frame_are_dropped(frames):
    gaps = [frame.assign(y=frame["y"].mask(frame.index % 10 == 0)) for frame in frames]
    fit = lm("y ~ a + f", gaps, na_action="exclude")
    assert_allclose(fit.vcov, lm("y ~ a + f", [frame.dropna() for frame in gaps]).vcov)
    assert (fit.nobs, fit.fitted.isna().sum()) == (135, 15)
    assert "15 observations deleted" in str(fit.summary())


def test_frames_of_any_format_agree_and_are_not_modified(frames):
    frames = [frame[["y", "a", "f"]] for frame in frames]
    copies, expected = [frame.copy() for frame in frames], lm("y ~ .", frames).tidy()
    for data in (
        tuple(frame.to_dict("list") for frame in frames),
        [pl.DataFrame(frame.to_dict("list")) for frame in frames],
        [frames[0], frames[1].iloc[:, ::-1], frames[2].astype({"f": "category"})],
    ):
        pd.testing.assert_frame_equal(lm("y ~ .", data).tidy(), expected)
    assert all(map(pd.DataFrame.equals, frames, copies, strict=True))
    records = frames[0].to_dict("records")
    assert_allclose(lm("y ~ .", records).coef, lm("y ~ .", frames[0]).coef)


def test_each_warning_is_emitted_once(frames):
    with pytest.warns(CmcWarning) as caught:
        lm("y ~ a + I(2 * a) + log(b)", frames)
    assert len(caught) == 2


def test_pickle_holds_no_unused_column(frames):
    frames = [frame.assign(secret="confidential") for frame in frames]
    assert b"confidential" not in pickle.dumps(cmc("y ~ a + f", frames))
