"""Column types from polars, Arrow and CSV files, and ambiguous labels."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cmcformula import CmcError, clogit, cmc, coxph, glm, glmer, lm, lmer, load, polr
from cmcformula.formula import build_design
from cmcformula.sklearn import CMCClassifier, CMCRegressor

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(size=120), "g": np.arange(120) % 6 + 1})
DATA["h"] = np.arange(120) // 60 + 1
DATA["y"] = DATA.x + DATA.g * DATA.h + RNG.normal(size=120)
DATA["grade"] = np.digitize(DATA.x + RNG.logistic(size=120), [-1, 1])
DATA["t"], DATA["e"] = RNG.integers(1, 90, 120), RNG.integers(0, 2, 120)
GRADES = ["Low", "Medium", "High"]
DATA["s"] = np.array(GRADES)[DATA.grade]
PADDED = DATA.assign(g=DATA.g.map("{:03}".format), h=DATA.h.map("{:02}".format))


def reload_model(fit, tmp_path, **options):
    fit.save(tmp_path / "model.json")
    return load(tmp_path / "model.json", **options)


def round_trip_csv(data, **options):
    return pd.read_csv(io.StringIO(data.to_csv(index=False)), **options)


# Label matching in predict

LABEL_FORMATS = {
    "int": DATA.g,
    "float": DATA.g.astype(float),
    "text": DATA.g.astype(str),
    "float text": DATA.g.astype(float).astype(str),
    "padded": PADDED.g,
    "int categorical": DATA.g.astype("category"),
    "padded categorical": PADDED.g.astype("category"),
}


@pytest.mark.parametrize("fitted_format", ["int", "padded", "int categorical"])
@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (lmer, "y ~ x + (1 | g)"),
        (lmer, "y ~ x + (1 | h/g)"),
        (lm, "y ~ x + factor(g)"),
        (lm, "y ~ interaction(g, h)"),
        (coxph, "Surv(t, e) ~ x + strata(g)"),
    ],
)
def test_labels_match_by_value(function, formula, fitted_format, tmp_path):
    fit = function(formula, DATA.assign(g=LABEL_FORMATS[fitted_format]))
    for model in (fit, reload_model(fit, tmp_path)):
        for labels in LABEL_FORMATS.values():
            assert_allclose(model.predict(DATA.assign(g=labels)), fit.predict(), atol=1e-9)


def test_labels_match_in_comparisons_and_selections(tmp_path):
    fit = lm("y ~ I(g == '003') + h", PADDED)
    selection = cmc("y ~ x + (1 | g)", PADDED)
    for model in (fit, reload_model(fit, tmp_path), selection, selection.average()):
        assert_allclose(model.predict(round_trip_csv(PADDED)), model.predict(PADDED))


def test_logical_labels_match_by_value():
    mask = DATA.h == 1
    label_formats = [mask, mask.astype(str), mask.astype(str).str.upper(), mask.astype("category")]
    for fitted in label_formats:
        fit = lm("y ~ b", DATA.assign(b=fitted))
        for new in label_formats:
            assert_allclose(fit.predict(DATA.assign(b=new)), fit.fitted)


def test_large_integer_ids_match_exactly():
    ids = DATA.g + 2**60
    fit = lmer("y ~ x + (1 | g)", DATA.assign(g=ids.astype(str)))
    assert_allclose(fit.predict(DATA.assign(g=ids)), fit.predict())


@pytest.mark.parametrize("data", [DATA, PADDED])
@pytest.mark.parametrize("label", [99, "099", "new"])
def test_unseen_group_has_no_effect(data, label):
    fit = lmer("y ~ x + (1 | g)", data)
    assert_allclose(fit.predict(data.assign(g=label)), fit.coef.iloc[0] + fit.coef.x * data.x)


@pytest.mark.parametrize(
    ("fitted_labels", "new_labels", "message"),
    [
        (["1", "01", "2", "3", "4", "5"], [1], "ambiguous"),
        (["250.0", "250.1", "3", "4", "5", "6"], ["250.00"], "ambiguous"),
        (list("abcdef"), ["A"], "only by case"),
        (np.arange(6) / 10, np.array([0.1], dtype="float32"), "rounding"),
        ([f"{day} days" for day in range(6)], [1], "new data have numbers"),
        (["NA", "DE", "FR", "IT", "ES", "PT"], ["DE", None], "keep_default_na"),
        ([f"0{day}/01/2020" for day in range(1, 7)], [pd.Timestamp("2020-01-02")], "strftime"),
    ],
)
def test_ambiguous_group_labels_raise(fitted_labels, new_labels, message):
    design = build_design("y ~ (1 | g)", DATA.assign(g=np.array(fitted_labels)[DATA.g - 1]))
    with pytest.raises(CmcError, match=message):
        design.encode_new_data({"g": new_labels})


@pytest.mark.parametrize("fitted", [DATA, PADDED])
def test_sklearn_matches_labels_before_replacing_unseen_ones(fitted):
    model = CMCRegressor("~ factor(g)", unseen="commonest").fit(fitted[["g"]], DATA.y)
    means = DATA.groupby("g").y.mean()
    for labels in ([3, 6, 99], ["003", "006", "new"]):
        assert_allclose(model.predict(pd.DataFrame({"g": labels})), means[[3, 6, 1]])


def test_cox_accepts_categorical_status():
    fit = coxph("Surv(t, e) ~ x + strata(h)", DATA)
    expected = fit.predict(DATA, type="expected")
    from_csv = round_trip_csv(DATA, dtype={"e": "category", "h": "category"})
    for data in (DATA.astype({"e": "category", "h": "category"}), from_csv):
        assert_allclose(fit.predict(data, type="expected"), expected)
        assert_allclose(coxph("Surv(t, e) ~ x + strata(h)", data).coef, fit.coef)


# Durations

DURATIONS = DATA.assign(t=pd.to_timedelta(DATA.t, unit="h"))


def test_durations_predict_in_any_unit(tmp_path):
    fit = lm("y ~ t", DURATIONS)
    data_formats = [
        DURATIONS.astype({"t": "timedelta64[ms]"}),
        DURATIONS.astype({"t": "category"}),
        DURATIONS.assign(t=pd.Series(list(DURATIONS.t.to_numpy()), dtype=object)),
        round_trip_csv(DURATIONS),
        pa.table(DURATIONS),
        pl.from_pandas(DURATIONS),
    ]
    for model in (fit, reload_model(fit, tmp_path)):
        for data in data_formats:
            assert_allclose(model.predict(data), fit.fitted)
    table = fit.effects()["t"]
    assert_allclose(table.fit.iloc[[0, -1]].sort_values(), [fit.fitted.min(), fit.fitted.max()])


@pytest.mark.parametrize(("fitted", "new"), [(DURATIONS, DATA), (DATA, DURATIONS)])
def test_mixing_durations_and_numbers_raises(fitted, new, tmp_path):
    fit = lm("y ~ log(t)", fitted)
    for model in (fit, pickle.loads(pickle.dumps(fit)), reload_model(fit, tmp_path)):
        with pytest.raises(CmcError, match="durations"):
            model.predict(new)


# Row-dependent functions

ROW_DEPENDENT = {
    "standardize": lambda x: (x - x.mean()) / x.std(),
    "rank": lambda x: x.rank(),
    "lag": lambda x: x.shift(fill_value=0),
    "cumulative sum": lambda x: x.cumsum(),
    "winsorize": lambda x: x.clip(upper=x.quantile(0.99)),
    "median split": lambda x: np.where(x > x.median(), "high", "low"),
    "quartiles": lambda x: pd.qcut(x, 4, labels=False),
    "matrix": lambda x: np.c_[x, (x - x.min()) ** 2],
    "closure": lambda x: x * DATA.t.to_numpy(),
}


@pytest.mark.parametrize("name", ROW_DEPENDENT)
def test_row_dependent_function_predicts_only_the_fitted_data(name, tmp_path):
    fit = lm("y ~ f(x)", DATA, functions={"f": ROW_DEPENDENT[name]})
    assert_allclose(fit.predict(DATA), fit.fitted)
    for new in (DATA.head(1), DATA.head(5), DATA[::-1]):
        with pytest.raises(CmcError, match=r"f\(x\) cannot be computed for new data.*scale\(\)"):
            fit.predict(new)
    with pytest.raises(CmcError, match=r"f\(x\) cannot be computed for new data"):
        fit.save(tmp_path / "model.json")


@pytest.mark.parametrize(
    "right_side",
    ["rev(x)", "I(g %in% h)", "I(x - f(x))", "v", "offset(x - f(x))", "(1 | I(x > f(x)))"],
)
def test_other_row_dependent_expressions_raise(right_side):
    design = build_design(f"y ~ {right_side}", DATA, functions={"f": np.mean, "v": DATA.x})
    with pytest.raises(CmcError, match="cannot be computed for new data"):
        design.encode_new_data(DATA[::-1])


def test_row_dependence_detected_in_new_data_raises(tmp_path):
    functions = {"impute": lambda x: x.fillna(x.mean())}
    fit = lm("y ~ impute(x)", DATA, functions=functions)
    for model in (fit, reload_model(fit, tmp_path, functions=functions)):
        assert_allclose(model.predict(DATA.head(3)), fit.fitted[:3])
        with pytest.raises(CmcError, match="cannot be computed for new data"):
            model.predict({"x": [1, np.nan, 3]})


@pytest.mark.parametrize(
    "right_side",
    ["f(x - mean(x))", "upper(s)", "both(x)", "I(s %in% rev(levels(s)))", "f(x) + (1 | upper(s))"],
)
def test_row_wise_functions_predict(right_side):
    functions = {
        "f": lambda x: np.tanh(x.astype("float32")),
        "upper": lambda s: s.str.upper(),
        "both": lambda x: np.c_[x, x**2],
    }
    design = build_design(f"y ~ {right_side}", DATA, functions=functions)
    for count in (1, 7):
        actual = design.encode_new_data(DATA.head(count)).values
        assert_allclose(actual, design.build_matrix().values[:count], rtol=1e-6)


# Level order

UNORDERED = {
    "text": DATA.s,
    "sorted categorical": DATA.s.astype("category"),
    "sorted ordered categorical": pd.Categorical(DATA.s, ordered=True),
    "arrow dictionary": pd.arrays.ArrowExtensionArray(pa.array(DATA.s).dictionary_encode()),
    "order of appearance": pd.Categorical(DATA.s, ["Low", "High", "Medium"]),
    "digits": DATA.grade.map({0: "1", 1: "2", 2: "10"}),
    "mixed units": DATA.grade.map({0: "2 weeks", 1: "6 months", 2: "1 year"}),
}


@pytest.mark.parametrize("name", UNORDERED)
@pytest.mark.parametrize(
    "response", ["s", "ordered(s)", "as.ordered(s)", "factor(s, ordered = TRUE)", "factor(s)"]
)
def test_default_level_order_raises(name, response):
    with pytest.raises(CmcError, match=r"no order.*c\(<lowest>, \.\.\., <highest>\)"):
        polr(f"{response} ~ x", DATA.assign(s=UNORDERED[name]))


def test_default_level_order_raises_in_a_term_and_after_relevel():
    fit = lm("y ~ x", DATA)
    for _ in range(2):
        with pytest.raises(CmcError, match="no order"):
            fit.update(". ~ . + ordered(s)")
    with pytest.raises(CmcError, match="no order"):
        polr("relevel(s, 'Low') ~ x", DATA)


@pytest.mark.parametrize(
    ("response", "labels"),
    [
        ("ordered(s, levels = c('Low', 'Medium', 'High'))", GRADES),
        ("factor(s, levels = c('bad', 'good', 'great'))", ["bad", "good", "great"]),
        ("ordered(s)", ["1. poor", "2. fair", "3. good"]),
        ("ordered(s)", ["25-34", "35-44", "45+"]),
        ("ordered(s)", ["A", "B", "C"]),
        ("cut(grade, 3, labels = c('bad', 'good', 'great'))", GRADES),
    ],
)
def test_declared_or_implied_order_is_used(response, labels):
    fit = polr(f"{response} ~ x", DATA.assign(s=np.array(labels)[DATA.grade]))
    assert_allclose(fit.coef, polr("grade ~ x", DATA).coef)


@pytest.mark.parametrize("grades", [GRADES, ["bad", "good", "great"]])
def test_polars_enum_keeps_its_order(grades):
    labels = pl.Series("s", np.array(grades)[DATA.grade].tolist(), pl.Enum(grades))
    table = pl.from_pandas(DATA).with_columns(labels)
    expected = polr("grade ~ x", DATA).coef
    assert_allclose(polr("s ~ x", table.to_dict()).coef, expected)
    for y in (table["s"], table[["s"]], labels.to_arrow(), pd.Categorical(DATA.s, GRADES)):
        model = CMCClassifier(family="ordinal", keep=["x"]).fit(table[["x"]], y)
        assert_allclose(model.model_.coef, expected)


# Binary responses


@pytest.mark.parametrize("dtype", [str, "category"])
@pytest.mark.parametrize("extra_label", ["?", "", "Yes", "no ", "maybe"])
def test_third_label_in_a_binary_response_raises(extra_label, dtype):
    labels = DATA.e.map({0: "no", 1: "yes"}).where(DATA.index > 0, extra_label)
    data = DATA.assign(b=labels.astype(dtype))
    for fit in (
        lambda: glm("b ~ x", data, "quasibinomial", cluster="g"),
        lambda: cmc("b ~ x", data, "binomial"),
        lambda: glmer("b ~ x + (1 | g)", data, "binomial"),
        lambda: clogit("b ~ x + strata(g)", data),
        lambda: CMCClassifier(family="binomial").fit(data[["x"]], data.b),
    ):
        with pytest.raises(CmcError, match="exactly two distinct labels"):
            fit()
    if extra_label != "maybe":
        with pytest.raises(CmcError, match="stray labels"):
            CMCClassifier().fit(data[["x"]], data.b)


@pytest.mark.parametrize("labels", [("yes", "Yes"), ("no", " yes")])
def test_variants_in_a_two_label_response_raise(labels):
    with pytest.raises(CmcError, match="exactly two distinct labels"):
        glm("b ~ x", DATA.assign(b=np.array(labels)[DATA.e]), "binomial")


# Arrow and polars


@pytest.mark.parametrize("convert", [pa.array, lambda v: pa.chunked_array([v]), pl.Series])
@pytest.mark.parametrize(
    ("argument", "column"),
    [("weights", "t"), ("offset", "t"), ("subset", "b"), ("cluster", "s"), ("survey_weights", "t")],
)
def test_arguments_accept_arrow_and_polars_columns(convert, argument, column):
    data = DATA.assign(b=DATA.e == 1)[::-1]
    actual = lm("y ~ x", data, **{argument: convert([None, *data[column].tolist()[1:]])})
    expected = lm("y ~ x", data[1:], **{argument: column})
    assert_allclose(actual.coef, expected.coef)
    assert actual.nobs == expected.nobs


def test_unconvertible_unused_columns_are_ignored():
    count = len(DATA)
    polars_table = pl.from_pandas(DATA).with_columns(
        pl.col("g").cast(pl.Int128),
        large=pl.Series([2**100] * count, dtype=pl.Int128),
        day=pl.Series([2**30] * count).cast(pl.Date),
    )
    union = pa.UnionArray.from_sparse(pa.array([0] * count, pa.int8()), [pa.array(DATA.x)])
    arrow_table = (
        pa.table(DATA)
        .append_column("union", union)
        .append_column("day", pa.array([2**30] * count, pa.date32()))
        .append_column("clock", pa.array([1] * count, pa.time64("ns")))
    )
    expected = lm("y ~ x + g + s", DATA)
    arrow_columns = dict(zip(arrow_table.column_names, arrow_table.columns, strict=True))
    for table in (polars_table, polars_table.to_dict(), arrow_table, arrow_columns):
        fit = lm("y ~ x + g + s", table)
        assert_array_equal(fit.coef, expected.coef)
        assert_allclose(fit.predict(table), expected.fitted)
        assert len(fit.augment()) == count
