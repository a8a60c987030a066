"""User-defined functions and as.Date see times in the fitted column's timezone."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from cmcformula import CmcError, lm, load

ZONE = "America/New_York"
FUNCTIONS = {"hour": lambda t: t.dt.hour}
CONVERTERS = {
    "pandas": lambda data: data,
    "objects": lambda data: data.astype({"t": object}),
    "dateutil": lambda data: data.assign(t=data.t.dt.tz_convert(f"dateutil/{data.t.dt.tz}")),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "arrow_dtype": lambda data: pa.Table.from_pandas(data).to_pandas(types_mapper=pd.ArrowDtype),
}


def make_data(zone):
    """Return times that span a change to daylight saving time, with their local hour and day."""
    start = dt.datetime(2024, 3, 5, tzinfo=dt.UTC)
    times = [(start + dt.timedelta(hours=5 * i)).astimezone(zone) for i in range(60)]
    return pd.DataFrame({
        "t": times,
        "h": [time.hour for time in times],
        "day": [(time.date() - dt.date(1970, 1, 1)).days for time in times],
        "y": np.random.default_rng(0).normal(size=60),
    })  # fmt: skip


def check_predictions(fit, data, new_data, path):
    expected = lm("y ~ h + day", data)
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-7)
    fit.save(path)
    for model in (fit, load(path, functions=FUNCTIONS)):
        np.testing.assert_allclose(model.predict(new_data), expected.fitted, atol=1e-8)


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_fit_and_predict_use_fitted_timezone(convert, tmp_path):
    data = make_data(ZoneInfo(ZONE))
    fit = lm("y ~ hour(t) + as.Date(t)", convert(data), functions=FUNCTIONS)
    new_data = convert(data.assign(t=data.t.dt.tz_convert("Asia/Tokyo")))
    check_predictions(fit, data, new_data, tmp_path / "model.json")


@pytest.mark.parametrize("hours", [0, -3.5, 9])
def test_fixed_offset_survives_arithmetic_and_saving(hours, tmp_path):
    data = make_data(dt.timezone(dt.timedelta(hours=hours), "Custom"))
    fit = lm("y ~ hour(t + 0) + as.Date(ifelse(h < 9, t, t))", data, functions=FUNCTIONS)
    new_data = data.assign(t=data.t.dt.tz_convert(ZONE))
    check_predictions(fit, data, new_data, tmp_path / "model.json")


def test_missing_time_predicts_nan():
    data = make_data(ZoneInfo(ZONE))
    fit = lm("y ~ hour(t) + as.Date(t)", data, functions=FUNCTIONS)
    assert fit.predict({"t": [data.t[0], None]}).isna().tolist() == [False, True]


def test_several_timezones_raise_cmc_error():
    data = make_data(ZoneInfo(ZONE)).astype({"t": object})
    data.loc[0, "t"] = data.t[0].tz_convert("Asia/Tokyo")
    with pytest.raises(CmcError, match="several timezones"):
        lm("y ~ hour(t)", data, functions=FUNCTIONS)
