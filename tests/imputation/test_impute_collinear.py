"""na_action="impute" rejects aliasing that the imputed values would not preserve."""

import numpy as np
import pandas as pd
import pytest

from cmcformula import CmcError, lm

OPTIONS = {"na_action": "impute", "seed": 1, "m": 2}


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 400
    county = pd.Series(rng.choice(list("abcdef"), row_count))
    a, b = rng.lognormal(size=(2, row_count))
    columns = {"a": a, "b": b, "total": a + b, "county": county, "code": county.map(ord)}
    columns |= {"region": county.map(dict(zip("abcdef", "uuvvww", strict=True)))}
    columns |= {"north": county < "d", "south": 1.0 * (county >= "d")}
    incomplete = pd.DataFrame(columns).mask(rng.random((row_count, len(columns))) < 0.2)
    return incomplete.assign(y=np.log(a) + rng.normal(size=row_count), known_county=county)


@pytest.mark.parametrize(
    "terms",
    ["county + region", "known_county + region", "county + factor(code)", "north + south"],
)
@pytest.mark.filterwarnings("ignore::cmcformula.errors.AliasingWarning")
def test_aliased_categories_raise_cmc_error(data, terms):
    assert lm(f"y ~ {terms}", data, na_action="omit").coef.isna().any()
    with pytest.raises(CmcError, match=r"cannot be imputed.*collinear"):
        lm(f"y ~ {terms}", data, **OPTIONS)


def test_transformed_total_is_not_collinear(data):
    fit = lm("y ~ log(a) + log(b) + log(total)", data, **OPTIONS)
    assert fit.nobs == len(data) and fit.coef.notna().all()


def test_level_that_no_complete_row_has_is_not_collinear(data):
    fit = lm("y ~ a + county", data.assign(a=data.a.mask(data.county == "a")), **OPTIONS)
    assert fit.nobs == len(data) and fit.coef.notna().all()
