"""A design spec builds identical columns after a JSON or pickle round trip."""

import copy
import json
import pickle
import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support.formula_data import DATA, NEW, ODD, R

from cmcformula import CmcError
from cmcformula.formula import build_design, deserialize_spec, serialize_spec

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

EXTRA_FORMULAS = [
    "y ~ 1",
    "y ~ I(x > mean(x)) + cut(z, 3) + cut(x, c(-Inf, median(x), Inf)) + rank(z)",
    "y ~ reorder(a, y) + I(b %in% unique(b)) + factor(a, exclude = NULL):x",
    "y ~ C(a, contr.sum) + C(b, base = 2) + o + polym(x, z, degree = 2)",
    "Surv(exp(y), (x > z) + 1) ~ ns(x, 3) + strata(a, z > median(z)) + strata(o)",
    "a ~ bs(x, 4) + (scale(z) | a/b) + (0 + o | cut(x, 2)) + offset(z/sd(z))",
]


def serialize_design(design):
    return json.loads(json.dumps(serialize_spec(design.spec), allow_nan=False))


def assert_encodings_equal(actual, expected):
    for field in ("values", "offset", "index", "strata"):
        assert_array_equal(getattr(actual, field), getattr(expected, field))
    for left, right in zip(actual.random, expected.random, strict=True):
        for pair in zip(left, right, strict=True):
            assert_array_equal(*pair)


@pytest.mark.parametrize(
    ("formula", "data"),
    [
        *((case["formula"], DATA) for case in (*R["chosen"], *R["random"][:40])),
        *((case["formula"], ODD) for case in R["named_oddly"]),
        *((formula, DATA) for formula in EXTRA_FORMULAS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deserialized_spec_builds_identical_columns(formula, data):
    design = build_design(formula, data)
    loaded = deserialize_spec(serialize_design(design))
    assert serialize_spec(loaded) == serialize_design(design)
    assert (loaded.formula, loaded.fixed.terms) == (design.formula, design.terms)
    assert loaded.fixed.names == design.build_matrix().names
    for restored in (loaded, pickle.loads(pickle.dumps(design))):
        for rows in (data[:1], NEW if data is DATA else data):
            assert_encodings_equal(
                restored.encode_new_data(rows, "nan"), design.encode_new_data(rows, "nan")
            )
    assert_array_equal(loaded.encode_new_response(data).take(design.index, axis=0), design.response)


def test_arguments_dates_and_submodels_are_serialized():
    data = DATA.assign(day=pd.date_range("2020-01-01", periods=len(DATA)))
    contrast_matrix = pd.DataFrame({"one": [0, 1, -1], "two": [-2, 1, 1]}, index=["r", "p", "q"])
    design = build_design(
        "y ~ poly(x, 3) + a + day + o", data, offset="z", contrasts={"a": contrast_matrix}
    )
    submodel = design.select_terms(["poly(x, 2)", "a", "day", "o"]).take_rows(
        np.flatnonzero(data.o != "lo")
    )
    loaded = pickle.loads(pickle.dumps(deserialize_spec(serialize_design(submodel))))
    assert_encodings_equal(
        loaded.encode_new_data(data, "nan"), submodel.encode_new_data(data, "nan")
    )
    with pytest.raises(CmcError, match="passed as an array"):
        deserialize_spec(
            serialize_design(build_design("y ~ x", data, offset=data.z))
        ).encode_new_data(data)


def test_serialized_threshold_has_full_precision():
    design = build_design("y ~ I(x >= 0.30000000000000004) + I(z < 1e999)", DATA)
    new = deserialize_spec(serialize_design(design)).encode_new_data(
        {"x": [0.3, 0.1 + 0.2], "z": [1, 1]}
    )
    assert new.values[:, 1].tolist() == [0, 1]


def test_serialized_size_is_independent_of_row_count():
    def get_serialized_size(n):
        rng = np.random.default_rng(0)
        data = {"y": rng.normal(size=n), "x": rng.normal(size=n), "id": [f"p{i}" for i in range(n)]}
        return len(json.dumps(serialize_design(build_design("y ~ ns(x, 3) + I(id == 'p1')", data))))

    assert get_serialized_size(5000) < get_serialized_size(50) + 20


def test_deserialization_requires_user_functions_but_not_constants():
    calls = []

    def log(x, limit):
        calls.append(type(limit))
        return x.clip(upper=limit)

    functions = {"log": log, "bands": [-9, 1, 99], "unused": print}
    design = build_design("y ~ log(x, mean(x)) + cut(z, bands)", DATA, functions=functions)
    with pytest.raises(CmcError, match=r"user-defined 'log'.*functions=\{'log'"):
        deserialize_spec(serialize_design(design))
    serialized = serialize_design(design)
    assert set(calls) == {float}
    calls.clear()
    loaded = deserialize_spec(serialized, {"log": log})
    assert not calls
    assert_array_equal(loaded.encode_new_data(DATA[:1]).values, design.build_matrix().values[:1])
    assert calls == [float]
    with pytest.raises(CmcError, match="a value for each row"):
        serialize_design(build_design("y ~ v", DATA, functions={"v": DATA.x}))


def test_functions_argument_does_not_override_serialized_builtins():
    design = build_design("y ~ exp(x)", DATA)
    assert_encodings_equal(
        deserialize_spec(serialize_design(design), {"exp": abs}).encode_new_data(NEW),
        design.encode_new_data(NEW),
    )


def iterate_entries(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_entries(value[key])


@pytest.mark.parametrize("formula", EXTRA_FORMULAS[1:])
def test_corrupted_spec_raises_or_encodes_identically(formula):
    design, rng = build_design(formula, DATA), random.Random(0)
    original, expected = serialize_design(design), design.encode_new_data(NEW, "nan")
    count = len(list(iterate_entries(original)))
    for number in rng.sample(range(count), min(count, 100)):
        corrupted = copy.deepcopy(original)
        container, key = list(iterate_entries(corrupted))[number]
        if isinstance(container, dict) and rng.random() < 0.5:
            del container[key]
        else:
            container[key] = rng.choice([{"odd": 1}, [[]]])
        try:
            loaded = deserialize_spec(corrupted)
        except CmcError as error:
            assert "damaged" in str(error)
        else:
            assert_encodings_equal(loaded.encode_new_data(NEW, "nan"), expected)


@pytest.mark.parametrize("invalid_spec", [None, [], "text", {}, {"functions": []}])
def test_invalid_spec_raises_cmc_error(invalid_spec):
    with pytest.raises(CmcError, match="damaged"):
        deserialize_spec(invalid_spec)


def test_serialized_expression_rejects_unknown_functions():
    corrupted = serialize_design(build_design("y ~ x", DATA, offset="z"))
    corrupted["offsets"][0]["expression"] = "eval(1)"
    with pytest.raises(CmcError, match=r"damaged.*unknown function 'eval'"):
        deserialize_spec(corrupted)
