"""New times must be timezone-aware if and only if the fitted ones were."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from cmcformula import CmcError, lm, load

NAIVE = pd.Series(pd.date_range("2020-01-01", periods=40, freq="h"))
AWARE = NAIVE.dt.tz_localize("Asia/Tokyo")
RESPONSE = np.arange(40) + np.random.default_rng(0).normal(size=40)
CONVERSIONS = {
    "pandas": lambda times: times,
    "object": lambda times: times.astype(object),
    "text": lambda times: times.astype(str),
    "category": lambda times: times.astype("category"),
    "arrow": lambda times: times.convert_dtypes(dtype_backend="pyarrow"),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize(
    ("fitted", "equivalent", "mismatched"),
    [(AWARE, AWARE.dt.tz_convert("Europe/Paris"), NAIVE), (NAIVE, NAIVE, AWARE)],
    ids=["aware", "naive"],
)
def test_timezone_mismatch_raises_cmc_error(fitted, equivalent, mismatched, convert, tmp_path):
    fit = lm("y ~ time", {"y": RESPONSE, "time": fitted})
    for model in (fit, load(fit.save(tmp_path / "model.json"))):
        assert_allclose(model.predict({"time": convert(equivalent)}), fit.fitted, atol=1e-6)
        with pytest.raises(CmcError, match="tz_localize"):
            model.predict({"time": convert(mismatched)})


def test_effects_accept_timezone_aware_times():
    actual, expected = (
        lm("y ~ time", {"y": RESPONSE, "time": times}).effects("time")["time"]
        for times in (AWARE, AWARE.dt.tz_convert(None))
    )
    pd.testing.assert_frame_equal(actual, expected)
