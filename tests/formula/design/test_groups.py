"""Surv responses, strata, random terms and clusters; see fixtures/formula_groups.R."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.paths import load_fixture

from cmcformula import CmcError, CmcWarning
from cmcformula.formula import build_design

R = load_fixture("formula_groups")
DATA = pd.DataFrame(R["data"])
COMPLETE = DATA.dropna()


def parametrize_cases(name):
    return pytest.mark.parametrize("case", R[name], ids=lambda case: case["text"])


def get_row_labels(groups):
    return [groups.levels[code] for code in groups.codes]


@parametrize_cases("responses")
def test_surv_response_matches_r(case):
    design = build_design(f"{case['text']} ~ x", DATA)
    assert design.response_kind == "survival" and design.features == {"survival"}
    assert_array_equal(design.response, case["values"])
    for row in range(4):
        assert_array_equal(
            design.spec.encode_new_response(DATA[row : row + 1])[0], case["values"][row]
        )


@parametrize_cases("strata")
def test_strata_match_r(case):
    design = build_design(f"Surv(exit, s) ~ x + {case['text']}", DATA)
    assert [term.label for term in design.terms] == ["x"]
    assert list(design.strata.levels) == case["levels"]
    assert design.strata.codes.tolist() == case["codes"]
    assert (
        design.encode_new_data(DATA.loc[design.index[::-5]]).strata.tolist() == case["codes"][::-5]
    )


@pytest.mark.filterwarnings("ignore:the group label")
@parametrize_cases("random")
def test_random_terms_match_lme4(case):
    design = build_design(f"y ~ x + {case['text']}", DATA)
    assert design.formula == f"y ~ x + {case['text']}" and len(design.terms) == 1
    encoded = design.encode_new_data(DATA.loc[design.index[:3]]).random
    for term, new, expected in zip(design.random, encoded, case["terms"], strict=True):
        assert (term.label, term.group) == (expected["label"], expected["group"])
        assert (list(term.levels), list(term.names)) == (expected["levels"], expected["names"])
        assert term.codes.tolist() == expected["codes"]
        sums = np.cos(np.arange(1, len(term.values) + 1)) @ term.values
        assert_allclose(sums, expected["sums"], atol=1e-8)
        assert_array_equal(new.codes, term.codes[:3])
        assert_allclose(new.values, term.values[:3])


DATE_DATA = COMPLETE.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(COMPLETE.exit, "D"))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Surv(exit, entry) ~ x", "status has the values '0', '1', '2', '3'.*status == 1"),
        ("Surv(exit, 2 * s) ~ x", "status has the values '0', '2'"),
        ("Surv(exit, b) ~ x", "status has the values 'u', 'vvv'"),
        ("Surv(exit, entry, s) ~ x", "stop is not after the start in 45 rows, first at index 0"),
        ("Surv(exit, exit, s) ~ x", "stop is not after"),
        ("Surv(day, s) ~ x", "not dates; pass the time from"),
        ("Surv(exit, s, type = 'left') ~ x", "only Surv"),
        ("y ~ Surv(exit, s)", "on the left"),
        ("y ~ x * strata(a)", r"x:factor\(g\) \+ strata"),
        ("y ~ I(strata(a))", "must be a separate term"),
        ("y ~ strata(a, na.group = TRUE)", "addNA"),
        ("y ~ x + cluster(a)", "cluster="),
        ("y ~ x:(1 | a)", "cannot be in interactions"),
        ("y ~ x + 1 | a", "in brackets"),
        ("y ~ (1 | a + b)", "crossed"),
        ("y ~ (x | 1)", "must be a variable"),
        ("y ~ (0 | a)", "not a random term"),
        ("y ~ (. | a)", "not a random term"),
        ("y ~ (1 | a | b)", "not a random term"),
        ("y ~ (1 | aa)", "did you mean 'a'"),
    ],
)
def test_invalid_grouping_terms_raise_cmc_error(formula, message):
    with pytest.raises(CmcError, match=message):
        build_design(formula, DATE_DATA)


def test_surv_accepts_date_differences_and_validates_after_subset():
    design = build_design("Surv(day - as.Date('2020-01-01'), s) ~ x", DATE_DATA)
    assert_array_equal(design.response[:, 0], COMPLETE.exit)
    design = build_design("Surv(10, exit, s) ~ x", COMPLETE, subset="exit > 10")
    assert len(design.response) == (COMPLETE.exit > 10).sum()


def test_dot_excludes_grouping_variables():
    design = build_design(
        "Surv(entry, exit, s) ~ . + strata(a) + (x | b:f)",
        COMPLETE,
        cluster="k",
        survey_weights="z",
    )
    assert [term.label for term in design.terms] == ["y", "x"]
    assert design.features == {"survival", "strata", "random", "cluster", "survey_weights"}
    design.validate_features("it", design.features)
    for feature in design.features:
        with pytest.raises(CmcError, match="it does not take"):
            design.validate_features("it", design.features - {feature})
    explicit = build_design("y ~ . + a + (1 | a)", COMPLETE[["y", "x", "a"]])
    assert [term.label for term in explicit.terms] == ["x", "a"]


def test_derived_designs_preserve_grouping_terms():
    design = build_design(
        "y ~ x + entry + strata(a) + (exit | b:f)",
        COMPLETE,
        cluster="k",
        survey_weights=COMPLETE.z + 1,
    )
    rows = np.flatnonzero((COMPLETE.a != "p") & (COMPLETE.k != 1) & (COMPLETE.f != "lo"))[::-1]
    subset_design = design.take_rows(rows)
    derived_designs = [
        subset_design,
        subset_design.select_terms(["x"]),
        subset_design.update_formula("~ .^2", True),
        subset_design.update_formula("~ . - x"),
    ]
    for derived in [*derived_designs, pickle.loads(pickle.dumps(subset_design))]:
        data = COMPLETE.iloc[rows]
        assert derived.formula.endswith(" + strata(a) + (exit | b:f)")
        assert (
            derived.strata.levels == ("q", "rr")
            and get_row_labels(derived.strata) == data.a.tolist()
        )
        assert derived.clusters[0].levels == ("2", "10")
        assert get_row_labels(derived.clusters[0]) == [f"{k:g}" for k in data.k]
        assert get_row_labels(derived.random[0]) == (data.b + ":" + data.f).tolist()
        assert_array_equal(derived.random[0].values[:, 1], data.exit)
        assert_array_equal(derived.survey_weights, data.z + 1)
        assert_array_equal(derived.encode_new_data(data).random[0].codes, derived.random[0].codes)
        assert not derived.offset.any() and (derived.weights == 1).all()
    ungrouped = design.update_formula(
        ". ~ . - strata(a) - (exit | b:f)", cluster=None, survey_weights=None
    )
    assert ungrouped.formula == "y ~ x + entry" and not ungrouped.features
    assert design.update_formula("~ x").formula == "y ~ x"
    assert design.select_terms([]).formula == "y ~ 1 + strata(a) + (exit | b:f)"
    assert [term.label for term in design.expand_scope("~ .^2")] == ["x", "entry", "x:entry"]
    assert design.describe_non_term("strata( a )") and design.describe_non_term("(exit|b:f)")


@pytest.mark.parametrize("options", [{"formula": "y ~ x + (1 | k)"}, {"cluster": "k"}])
def test_missing_group_label_warns(options):
    with pytest.warns(CmcWarning, match="group label k is missing in 1 row"):
        design = build_design(**{"formula": "y ~ x", "data": DATA} | options)
    assert design._dropped.missing == {"k": 1}


def test_invalid_clusters_and_survey_weights_raise_cmc_error():
    for options, message in [
        ({"cluster": [1, 2]}, "length 2"),
        ({"survey_weights": "x"}, "negative"),
        ({"survey_weights": "z", "weights": "z"}, "not both"),
    ]:
        with pytest.raises(CmcError, match=message):
            build_design("y ~ x", COMPLETE, **options)


@pytest.mark.parametrize("dtype", [str, "category"])
@pytest.mark.parametrize("group", ["a", "factor(a)", "a:b"])
def test_unseen_group_is_encoded_as_minus_one(group, dtype):
    design = build_design(f"y ~ x + (1 | {group})", COMPLETE.astype({"a": dtype}))
    new = design.encode_new_data(COMPLETE[:3].assign(a=["new", COMPLETE.a.iloc[1], None]))
    assert new.random[0].codes.tolist() == [-1, design.random[0].codes[1], -1]
    assert_array_equal(new.values, design.build_matrix().values[:3])
    spec = design.spec.drop_grouping_terms()
    assert spec.encode_new_data({"x": [1.0]}).values.tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", [str, "category"])
@pytest.mark.parametrize(
    "term", ["a", "factor(a)", "addNA(a)", "interaction(a, b)", "paste(a, b)", "strata(a, b)"]
)
def test_unseen_level_raises_or_yields_nan(term, dtype):
    design = build_design(f"y ~ ns(x, 2) + f + {term} + offset(z)", COMPLETE.astype({"a": dtype}))
    new = COMPLETE[:4].assign(a=["new", *COMPLETE.a[1:4]], f=[*COMPLETE.f[:3], "odd"])
    with pytest.raises(CmcError, match="unseen='nan'"):
        design.encode_new_data(new[:3])
    result = design.encode_new_data(new, unseen="nan")
    assert np.isnan(result.values[[0, 3]]).all() and np.isnan(result.offset[[0, 3]]).all()
    assert_allclose(result.values[1:3], design.build_matrix().values[1:3])
    assert not design.strata or result.strata.tolist() == [-1, *design.strata.codes[1:3], -1]
    assert np.isnan(design.encode_new_data(new[:1], unseen="nan").values).all()


@pytest.mark.parametrize(
    ("response", "kind"),
    [
        *[("y", "number"), ("k", "whole"), ("x > 0", "logical"), ("a", "text")],
        *[("factor(k)", "factor"), ("ordered(k)", "ordered"), ("cbind(entry, exit)", "matrix")],
    ],
)
def test_response_kind_is_inferred(response, kind):
    assert build_design(f"{response} ~ z", COMPLETE).response_kind == kind


def test_response_categories_exclude_empty_levels():
    assert build_design("k ~ x", COMPLETE).categories.levels == ("1", "2", "10")
    design = build_design("factor(a, c('rr', 'none', 'q', 'p')) ~ x", COMPLETE)
    assert design.categories.levels == ("rr", "q", "p")
    assert get_row_labels(design.categories) == COMPLETE.a.tolist()
    assert design.empty_response_levels == ("none",)
