"""The rows and columns that a design retains, and their isolation from the caller's data."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from cmcformula import CmcError, cmc, glm
from cmcformula.formula import build_design
from cmcformula.formula.evaluation import frame
from cmcformula.formula.evaluation.summaries import STATISTICS

rng = np.random.default_rng(2)
DATA = pd.DataFrame(rng.normal(size=(40, 5)), columns=["y", "x", "z", "t", "salary"]).assign(
    w=rng.uniform(1, 2, 40), g=["p", "q"] * 20, ward=["Oncology", "Burns"] * 2 + ["Renal"] * 36
)
DATA.index += 100
DATA.loc[[103, 107], "z"] = np.nan


def round_trip_pickle(instance):
    return pickle.loads(pickle.dumps(instance))


def pickle_contains_column(instance, column):
    serialized = pickle.dumps(instance)
    return any(value.tobytes() in serialized for value in DATA[column].dropna().to_numpy())


def test_pickle_contains_only_used_columns():
    design = build_design("y ~ poly(x, 2) + z + g", DATA, weights="w", subset="t > -9")
    design.update_formula(". ~ . + rank(salary) + factor(ward)")  # caches both in the shared frame
    assert not pickle_contains_column(design, "salary") and b"Oncology" not in pickle.dumps(design)
    assert list(round_trip_pickle(design).data) == ["y", "x", "z", "t", "w", "g"]
    smaller = design.select_terms(["poly(x, 1)"])
    assert pickle_contains_column(design, "z") and not pickle_contains_column(smaller, "z")
    assert_array_equal(
        round_trip_pickle(smaller).encode_new_data(DATA).values,
        smaller.encode_new_data(DATA).values,
    )
    for in_memory in (design, copy.deepcopy(design)):
        assert len(in_memory.update_formula(". ~ . + salary").terms) == 4
        assert in_memory.get_column("ward").tolist() == DATA.dropna().ward.tolist()


def test_pickled_results_omit_unused_columns():
    assert not pickle_contains_column(glm("y ~ . - salary", DATA), "salary")
    assert not pickle_contains_column(cmc("y ~ x + z + g", DATA), "salary")


@pytest.mark.parametrize(
    "supplied_data",
    [DATA, DATA[::-1], DATA.dropna(), DATA.reset_index(drop=True), DATA.to_dict("list")],
)
def test_unpickled_design_accepts_data_argument(supplied_data):
    design = build_design("y ~ scale(x) + z + g", DATA).select_terms(["scale(x)", "g"])
    loaded = round_trip_pickle(design)
    with pytest.raises(CmcError, match=r"no column 'salary' in this reloaded.*data="):
        loaded.update_formula(". ~ . + salary", same_rows=True)
    larger = loaded.update_formula(". ~ . + salary + ward", same_rows=True, data=supplied_data)
    expected = design.update_formula(". ~ . + salary + ward", same_rows=True)
    assert_array_equal(larger.build_matrix().values, expected.build_matrix().values)
    assert larger.index.equals(expected.index) and larger.n_dropped == 2


def test_attach_data_rejects_mismatched_rows():
    design = round_trip_pickle(build_design("y ~ x", DATA))
    with pytest.raises(CmcError, match="lacks some"):
        design.attach_data(DATA[:30])
    with pytest.raises(CmcError, match="y in data= has changed since"):
        design.attach_data(DATA[::-1].reset_index(drop=True))


def test_same_rows_update_accepts_weights_and_subset():
    design = build_design("y ~ x + z", DATA).select_terms(["x"])
    assert_array_equal(design.update_formula("~ .", True, weights="w").weights, DATA.dropna().w)
    subset_design = design.update_formula("~ .", True, subset="g == 'q'")
    assert subset_design.index.equals(DATA.dropna().query("g == 'q'").index)


@pytest.mark.parametrize("is_large", [False, True])
def test_mutating_backing_array_does_not_affect_design(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(frame, "_MAX_EAGER_COPY_CELLS", 10)
    array = np.random.default_rng(0).normal(size=(30, 4))
    original = array.copy()
    design = build_design("y ~ x + I(z)", pd.DataFrame(array, columns=list("yxzu"), copy=False))
    array[:] = 7
    for retained in (design, round_trip_pickle(design), design.update_formula(". ~ .")):
        assert_array_equal(retained.build_matrix().values[:, 1:], original[:, 1:3])
        assert_array_equal(retained.data.iloc[:, :3], original[:, :3])
    assert is_large or design.get_column("u").tolist() == original[:, 3].tolist()


def make_data_with_missing(**missing_rows):
    data = DATA.fillna(0.5).reset_index(drop=True)
    return data.assign(
        **{name: data[name].mask(data.index.isin(r)) for name, r in missing_rows.items()}
    )


def test_excess_missing_error_reports_counts_per_column():
    design = build_design(
        "y ~ x * z + t", make_data_with_missing(y=range(4), x=range(20), z=range(15, 26))
    )
    with pytest.raises(CmcError) as error:
        design.validate_missing_fraction()
    assert str(error.value).splitlines()[:4] == [
        "missing predictors exclude 22 of the 36 rows that have a response:",
        "  x is missing in 16; removing it recovers 11 rows",
        "  z is missing in 11; removing it recovers 6 rows",
        "Without 'x', 25 rows would remain.",
    ]
    assert design._dropped.missing == {"y": 4, "x": 20, "z": 11}
    assert design.dropped_note == "26 rows dropped for missing values in x (20), z (11), y (4)."
    assert design.dropped_note in design.select_terms(["t"]).notes


@pytest.mark.parametrize("missing_rows", [{"x": range(20)}, {"y": range(30), "x": range(35)}, {}])
def test_missing_fraction_up_to_half_is_accepted(missing_rows):
    design = build_design("y ~ x + z", make_data_with_missing(**missing_rows))
    design.validate_missing_fraction()
    assert design.n_dropped == len(missing_rows.get("x", ()))


@pytest.mark.parametrize("seed", range(10))
def test_sum_and_mean_are_exact(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=300) * 10.0 ** rng.integers(-30 * seed, 30 * seed + 1, 300)
    values = rng.permutation(np.r_[values, -values[:290], np.arange(1, 12) / 10])
    total = sum(map(Fraction, values))
    assert STATISTICS["sum"](values) == float(total)
    assert STATISTICS["mean"](values) == float(total / len(values))


def test_level_order_and_contrasts_follow_dtype():
    labels = ["B", "25-29", "a", ">35", "<25"] * 8
    levels = ["a", "<25", "B", ">35", "25-29"]

    def get_column_names(column):
        return build_design("y ~ f", DATA.assign(f=column)).build_matrix().names[1:]

    assert get_column_names(labels) == ("f>35", "f25-29", "fa", "fB")
    assert get_column_names(pd.Categorical(labels, levels)) == ("f<25", "fB", "f>35", "f25-29")
    assert get_column_names(pd.Categorical(labels, levels, ordered=True)) == (
        "f.L",
        "f.Q",
        "f.C",
        "f^4",
    )
