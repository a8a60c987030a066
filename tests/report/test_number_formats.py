"""Number formatting matches R's."""

import pytest
from support.paths import load_fixture

from cmcformula.report.formatting.numbers import (
    format_coefficient_table,
    format_fixed,
    format_numbers,
    format_p_values,
)

R = load_fixture("number_formats")


@pytest.mark.parametrize(
    ("cases", "formatter"), [("formats", format_numbers), ("p_values", format_p_values)]
)
def test_vectors_match_r(cases, formatter):
    for case in R[cases]:
        assert formatter(case["x"], case["digits"]) == case["text"], case


def test_coefficient_tables_match_print_coefmat():
    header = ["Estimate", "Std. Error", "z value", "Pr(>|z|)"]
    for case in R["tables"]:
        names = "abcd"[: len(case["columns"][0])]
        lines = (
            format_coefficient_table(header, names, case["columns"], "eetp").to_text().splitlines()
        )
        assert lines[: len(case["text"])] == case["text"]


def test_non_finite_values_use_r_notation():
    values = [float("nan"), float("inf"), -float("inf"), -0.0001]
    assert format_fixed(values, 2) == ["NA", "Inf", "-Inf", "0.00"]
    assert format_numbers(values, 3, na="") == ["", "Inf", "-Inf", "-1e-04"]
