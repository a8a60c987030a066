"""Every model class can be saved, and files from earlier releases load and predict."""

import contextlib
import json

import numpy as np
import pandas as pd
import pytest
from fixtures.saved.write import AVERAGES, SAMPLES, SHRUNKEN, make_data
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from support.paths import FIXTURES_DIRECTORY

from cmcformula import CmcError, SavedModel, load, multinom, polr
from cmcformula.models.serialization.model_file import FORMAT_VERSION, read_model_file

SAMPLES_DIRECTORY = FIXTURES_DIRECTORY / "saved"
FILES = sorted(SAMPLES_DIRECTORY.glob("format-*/*.json"))
pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.errors.AliasingWarning")


@pytest.fixture(scope="module")
def data():
    return make_data()


def assert_predictions_match(actual, expected):
    if np.asarray(expected).dtype.kind == "f":
        assert_allclose(actual, expected, 1e-11, 1e-13)
    else:
        assert_array_equal(actual, expected)


def test_current_format_has_sample_of_each_class():
    assert {path.stem for path in FILES if path.parent.name == f"format-{FORMAT_VERSION}"} == set(
        SAMPLES | AVERAGES | SHRUNKEN
    )


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
@pytest.mark.filterwarnings("ignore:To protect the fitted rows")
def test_committed_file_reproduces_recorded_predictions(path):
    saved, expected = load(path), json.loads(path.with_suffix(".expected").read_text())
    assert list(saved.coef.index) == expected["names"] and saved.formula in str(saved)
    for options, values in expected["predictions"]:
        assert_predictions_match(saved.predict(expected["new"], **options).to_numpy(), values)


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_new_file_matches_fit_and_omits_predictor_values(name, data, tmp_path):
    fitter, formula, options, calls = SAMPLES[name]
    fit = fitter(formula, data, **options)
    path = fit.save(tmp_path / "model.json")
    # The default baseline hazard is approximate.
    saved = load(fit.save(tmp_path / "exact.json", data_values=True) if "cox" in name else path)
    new = data.assign(x=data.x.mask(data.index == 3))
    for call in [
        *calls,
        *({"type": kind} for kind in fit._model.likelihood.make_prediction_model().types),
    ]:
        actual, expected = (pd.DataFrame(model.predict(new, **call)) for model in (saved, fit))
        assert_frame_equal(actual, expected, rtol=1e-11, atol=1e-13)
    assert_frame_equal(saved.vcov, fit.vcov, check_exact=True)
    table = saved.tidy().dropna(axis=1, how="all")
    assert_frame_equal(table, fit.tidy()[table.columns], check_exact=True)
    interior_values = np.sort([data.x, data.z, data.y])[:, 1:-1]
    leaked = [
        value for value in interior_values.ravel().tolist() if repr(value) in path.read_text()
    ]
    assert not leaked


def test_format_1_strata_centres_have_no_standard_errors(data):
    with pytest.raises(CmcError, match="data_values=True"):
        load(SAMPLES_DIRECTORY / "format-1" / "clogit.json").predict(data, se_fit=True)


def test_predicted_classes_preserve_dtype(data, tmp_path):
    for fit in (polr("I(site %% 3) ~ x", data), multinom("y > 0 ~ x", data)):
        assert load(fit.save(tmp_path / "model.json")).predict(data).equals(fit.predict())


@pytest.mark.parametrize("name", ["cox", "clogit", "ordinal", "multinomial", "lmer"])
def test_missing_or_truncated_model_field_raises_cmc_error(name):
    stored = read_model_file(SAMPLES_DIRECTORY / "format-1" / f"{name}.json")
    model = stored["model"]
    for key, value in model.items():
        changes = [{k: v for k, v in model.items() if k != key}, model | {key: None}]
        with contextlib.suppress(TypeError, KeyError):
            changes.append(model | {key: value[:-1]})
        for changed in changes:
            with pytest.raises(CmcError, match="damaged"):
                SavedModel(stored | {"model": changed})
