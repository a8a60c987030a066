"""Compare terms, model matrices and fits with R's; see fixtures/formulas.R."""

import random

import numpy as np
import pandas as pd
import pytest
from support.formula_data import DATA, NEW, ODD, R

from cmcformula.formula import build_design

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

# The fixture has 11 digits, and a checksum sums 120 terms of either sign.
TOLERANCES = {"rel": 1e-8, "abs": 1e-8}


def parametrize_cases(name):
    return pytest.mark.parametrize("case", R[name], ids=lambda case: case["formula"])


def compute_checksum(values):
    return np.cos(np.arange(1, len(values) + 1)) @ values


def fit_least_squares(x, design):
    """Return the rank, the residual sum of squares and the coefficients."""
    y, norms = design.response - design.offset, np.linalg.norm(x, axis=0)
    norms[norms == 0] = 1
    coef, _, rank, _ = np.linalg.lstsq(x / norms, y, rcond=1e-10)
    return rank, np.sum((y - x / norms @ coef) ** 2), coef / norms


def add_intercept(values, design):
    return np.c_[np.ones((len(values), int(design.intercept))), values]


def assert_matches_r(design, case):
    matrix = design.build_matrix()
    assert [term.label for term in design.terms] == case["labels"]
    assert len(design.response) == case["n"]
    assert compute_checksum(design.response) == pytest.approx(case["response"], **TOLERANCES)
    assert compute_checksum(design.offset) == pytest.approx(case["offset"], **TOLERANCES)
    # If R's coding spans only part of a term, expect R's fit with one indicator per cell.
    expected = case.get("whole", case)
    for x in (add_intercept(design.build_blocks().values, design), matrix.values):
        rank, deviance, coef = fit_least_squares(x, design)
        assert rank == expected["rank"]
        assert deviance == pytest.approx(expected["deviance"], **TOLERANCES)
    if "whole" in case:
        return
    assert list(matrix.names) == case["names"]
    assert list(compute_checksum(matrix.values)) == pytest.approx(case["columns"], **TOLERANCES)
    if "predicted" in case:
        new = design.encode_new_data(NEW)
        expected = np.array(case["predicted"], dtype=float)
        assert new.values @ coef + new.offset == pytest.approx(expected, nan_ok=True, **TOLERANCES)


@parametrize_cases("chosen")
def test_curated_formulas_match_r(case):
    design = build_design(case["formula"], DATA)
    assert_matches_r(design, case)
    # Encoding a subset of the rows reproduces those rows of the training matrix.
    encoded = design.encode_new_data(DATA.loc[design.index[:3]]).values
    assert encoded == pytest.approx(design.build_matrix().values[:3], **TOLERANCES)


@parametrize_cases("named_oddly")
def test_columns_named_like_functions_and_keywords_match_r(case):
    assert_matches_r(build_design(case["formula"], ODD), case)


@parametrize_cases("random")
def test_random_formulas_match_r(case):
    assert_matches_r(build_design(case["formula"], DATA), case)


@pytest.mark.parametrize("case", R["updates"], ids=lambda case: case["change"])
def test_update_formula_matches_r(case):
    design = build_design(case["old"], DATA)
    assert_matches_r(design.update_formula(case["change"]), case["new"])
    assert design.update_formula(case["change"]).formula == case["new"]["formula"]
    assert [term.label for term in design.expand_scope(case["change"])] == case["new"]["labels"]


@pytest.mark.parametrize("name", R["contrasts"])
def test_contrasts_match_r(name):
    contrast_matrix = pd.DataFrame({"one": [0, 1, -1], "two": [-2, 1, 1]}, index=["r", "p", "q"])
    option = {"named": contrast_matrix, "unnamed": contrast_matrix.sort_index().to_numpy()}.get(
        name, f"contr.{name}"
    )
    case = R["contrasts"][name]
    design = build_design(case["formula"], DATA, contrasts={"a": option, "o": "treatment"})
    assert_matches_r(design, case)


@pytest.mark.parametrize("case", R["subsets"], ids=lambda case: case["subset"])
def test_subset_matches_r(case):
    design = build_design(case["formula"], DATA, subset=case["subset"])
    assert_matches_r(design, case)
    assert design.n_dropped == case["dropped"]


@parametrize_cases("thresholds")
def test_threshold_comparisons_match_r(case):
    for x, expected in zip(R["doses"], case["values"], strict=True):
        assert build_design(f"{case['formula']} ~ 1", {"x": x}).response.tolist() == expected


def test_text_levels_follow_icu_collation():
    words = sorted(R["sorted_words"])
    design = build_design("w ~ 1", {"w": words})
    assert list(design.response_levels) == R["sorted_words"]


def test_submodel_matches_its_formula_and_spans_its_column_blocks():
    rng = random.Random(1)
    complete = DATA.dropna()
    for case in R["random"][:200]:
        design = build_design(case["formula"], complete)
        term_indices = {i for i in range(len(design.terms)) if rng.random() < 0.6}
        submodel = design.select_terms(design.terms[i].label for i in term_indices)
        actual, refitted = (
            submodel.build_matrix(),
            build_design(submodel.formula, complete).build_matrix(),
        )
        assert actual.names == refitted.names
        np.testing.assert_array_equal(actual.values, refitted.values)
        values, blocks = design.build_blocks()
        columns = [j for block in blocks if term_indices & set(block.terms) for j in block.columns]
        block_fit = fit_least_squares(add_intercept(values[:, columns], design), design)
        assert block_fit[:2] == pytest.approx(
            fit_least_squares(actual.values, design)[:2], **TOLERANCES
        )
