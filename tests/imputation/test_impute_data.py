"""impute_data: dtypes, degenerate columns, and the distribution of its draws."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from cmcformula import CmcError, impute_data


def hide_values(column, rng, fraction=0.25):
    return column.mask(rng.random(len(column)) < fraction)


def make_numbers(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "y": x + rng.normal(size=row_count)}), rng


def assert_completed(frames, data):
    for frame in frames:
        assert not frame.isna().any(axis=None)
        pd.testing.assert_series_equal(frame.dtypes, data.dtypes)
        pd.testing.assert_index_equal(frame.index, data.index)
        for name in data:
            is_observed = data[name].notna().to_numpy()
            assert frame[name][is_observed].tolist() == data[name][is_observed].tolist()
            assert frame[name].isin(data[name].dropna()).all()


def test_dtypes_levels_index_and_observed_values_are_kept():
    data, rng = make_numbers(120)
    labels = pd.cut(data.y, 3, labels=["low", "mid", "high"])
    columns = {
        "float32": data.y.astype("float32"),
        "whole": (10 * data.y).round(),
        "Int64": (5 * data.x).round().astype("Int64") + 2**40,
        "Float64": np.exp(data.x).astype("Float64"),
        "boolean": (data.y > 0).astype("boolean"),
        "object_bool": (data.x > 1).astype(object),
        "ordered": labels,
        "unused level": pd.Series(pd.Categorical(list(labels), ["none", "mid", "low", "high"])),
        "str": labels.astype(str),
        "arrow": labels.astype("string[pyarrow]"),
        "date": pd.Timestamp("2020", tz="Asia/Tokyo") + pd.to_timedelta(data.x, "D"),
        7: pd.to_timedelta(data.y, "D"),
    }
    for name, column in columns.items():
        data[name] = hide_values(column, rng, 0.1)
    data.index = pd.Index(list("abc") * 40, name="repeated")
    original = data.copy()
    frames = impute_data(data, m=2, seed=1)
    assert_completed(frames, data)
    frames[0].iloc[:, 0] = 0.0
    pd.testing.assert_frame_equal(data, original)
    assert frames[1].x.equals(data.x)


def test_polars_frames_keep_their_schema():
    data = pl.DataFrame(
        {
            "count": pl.Series([1, None, 3, 4, 8, 2, 9, 7], dtype=pl.Int16),
            "nan": [0.5, 1.5, float("nan"), 2.0, None, 1.0, 3.0, 0.1],
            "flag": [True, False, None, True, False, True, True, False],
            "enum": pl.Series(["b", "a", "b", None] * 2, dtype=pl.Enum(["c", "b", "a"])),
            "text": ["u", None, "v", "u"] * 2,
            "lists": [[1]] * 8,
        }
    )
    for frame in impute_data(data, m=2, seed=1):
        assert frame.schema == data.schema
        assert frame.equals(frame.drop_nulls().drop_nans())
        assert frame[[0, 6, 7], :3].equals(data[[0, 6, 7], :3])


def test_seed_determines_20_different_frames():
    data, rng = make_numbers()
    data["x"] = hide_values(data.x, rng)
    frames = impute_data(data, seed=1)
    assert len({tuple(frame.x) for frame in frames}) == 20
    assert frames[3].equals(impute_data(data, seed=1)[3])
    assert not frames[3].equals(impute_data(data, seed=2)[3])


def test_complete_data_are_returned_unchanged():
    data, _ = make_numbers()
    assert [frame.equals(data) for frame in impute_data(data, m=2)] == [True, True]


def test_identifiers_constants_and_copies_leave_the_regression_intact():
    data, rng = make_numbers(400)
    expected = data.x.copy()
    data = data.assign(
        id=[f"p{i}" for i in range(400)], number=range(400), one=1.0, copy=2 * data.y
    )
    data["x"], data["constant"] = hide_values(data.x, rng), hide_values(data.one, rng)
    frames = impute_data(data, m=5, seed=1)
    assert_completed(frames, data)
    errors = [(frame.x - expected)[data.x.isna()].std() for frame in frames]
    assert np.mean(errors) == pytest.approx(1, abs=0.15)  # twice the residual variance of 1/2


def test_collinear_column_takes_the_nearest_observed_value():
    data, rng = make_numbers()
    data["total"] = hide_values(expected := data.x + data.y, rng)
    [frame] = impute_data(data, m=1, seed=1)
    distances = np.abs(expected.to_numpy()[:, None] - data.total.dropna().to_numpy()).min(axis=1)
    assert ((frame.total - expected).abs() <= distances + 0.02).all()


def test_separated_categories_are_imputed_correctly():
    data, rng = make_numbers()
    data["site"] = np.where(data.x > 0, "north", "south")
    data["flag"] = hide_values((data.x > 0).astype("boolean"), rng)
    frames = impute_data(data, seed=1)
    assert np.mean([(frame.flag == (data.x > 0))[data.flag.isna()] for frame in frames]) > 0.95


def test_rare_level_stays_rare():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(300, 15)))
    data["level"] = ["rare"] * 2 + ["a", "b"] * 99 + [None] * 100
    fraction = np.mean([frame.level[200:] == "rare" for frame in impute_data(data, 40, seed=1)])
    assert 0.003 < fraction < 0.025


def test_factor_with_many_levels_follows_its_predictor():
    rng = np.random.default_rng(0)
    codes = rng.integers(20, size=1000)
    data = pd.DataFrame({"x": codes + 0.1 * rng.normal(size=1000), "z": codes % 2})
    data["level"] = hide_values(pd.Series(codes, dtype="category"), rng)
    [frame] = impute_data(data, m=1, seed=1)
    assert (frame.level.astype(int) - codes)[data.level.isna()].abs().mean() < 1


def test_more_columns_than_rows_keep_the_spread():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(40, 120)))
    data["flag"] = pd.array([True, False] * 15 + [None] * 10)
    data.iloc[:10, 0] = np.nan
    frames = impute_data(data, m=10, seed=1)
    assert np.std([frame[0][:10] for frame in frames]) == pytest.approx(1, rel=0.25)
    assert np.mean([frame.flag[30:].mean() for frame in frames]) == pytest.approx(0.5, abs=0.15)


def test_point_mass_keeps_its_frequency():
    data, rng = make_numbers(1000)
    data["spend"] = hide_values(expected := np.maximum(data.y, 0), rng, 0.4)
    frames = impute_data(data[["x", "spend"]], m=5, seed=1)
    actual = np.mean([frame.spend == 0 for frame in frames])
    assert actual == pytest.approx((expected == 0).mean(), abs=0.03)


@pytest.mark.parametrize("dtype", ["float", "boolean"])
def test_between_imputation_variance_includes_the_parameters(dtype):
    # With 100 of 1000 observed, the mean's variance is 0.9 s^2 / 100, or a tenth without draws.
    values = np.random.default_rng(0).normal(size=100)
    observed = pd.Series(values if dtype == "float" else values > 0, dtype=dtype)
    frames = impute_data({"x": observed.reindex(range(1000))}, m=200, seed=1)
    actual = np.var([frame.x.mean() for frame in frames])
    assert actual == pytest.approx(0.9 * observed.var() / 100, rel=0.35)


def test_clusters_keep_their_correlation_and_their_constant_columns():
    rng = np.random.default_rng(0)
    school = np.repeat(np.arange(40), 10)
    size, effect = rng.normal(size=(2, 40))
    data = pd.DataFrame({"school": school, "size": size[school]})
    data["score"] = hide_values(pd.Series(2 * effect[school] + rng.normal(size=400)), rng, 0.4)
    data["size"] = hide_values(data["size"], rng).mask(school < 5)
    frames = impute_data(data, m=5, seed=1, cluster="school")
    assert_completed(frames, data)
    assert all((frame.groupby("school")["size"].nunique() == 1).all() for frame in frames)
    within = np.mean([frame.groupby("school").score.var().mean() for frame in frames])
    assert within == pytest.approx(data.groupby("school").score.var().mean(), rel=0.15)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([np.nan] * 20, "bad is missing in all 20 rows"),
        (pd.Categorical([None] * 20, ["a"]), "bad is missing in all 20 rows"),
        ([None] + [f"id{i}" for i in range(19)], "bad cannot be imputed.*identifier"),
        ([np.inf] + [1.0] * 19, "bad has infinite values"),
        ([None] + [[1]] * 19, "bad contains lists"),
    ],
)
def test_unusable_column_is_named(column, message):
    with pytest.raises(CmcError, match=message):
        impute_data(make_numbers(20)[0].assign(bad=column))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"m": 0}, "m must be"), ({"seed": "a"}, "seed must be"), ({"cluster": "g"}, "missing label")],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(CmcError, match=message):
        impute_data({"x": [1, None, 3], "g": ["a", "a", None]}, **options)
