"""A saved model reproduces its fit's predictions, and invalid files raise CmcError."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

from cmcformula import CmcError, CmcWarning, cmc, glm, lm, lmer, load
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.glm.likelihood import GLM
from cmcformula.models.serialization.model_file import FORMAT_VERSION, compute_checksum


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(120, 2)), columns=["x", "z"])
    frame["g"] = rng.choice(["é<b>", "NaN", "c"], 120)
    frame["t"], frame["site"] = rng.uniform(1, 2, 120), np.arange(120) % 12
    frame["y"] = rng.poisson(frame.t * np.exp(0.6 * frame.x + rng.normal(size=12)[frame.site] / 2))
    return frame.assign(secret=[f"patient {i}" for i in range(120)]).set_axis(range(500, 620))


@pytest.fixture
def file(data, tmp_path):
    return glm("y ~ ns(x, 3) + g", data, "quasipoisson").save(tmp_path / "model.json")


def edit_model_file(file, change):
    """Apply `change` to the JSON in `file`, recompute its checksum and return the path."""
    stored = json.loads(file.read_text())
    del stored["sha256"]
    change(stored)
    file.write_text(json.dumps(stored | {"sha256": compute_checksum(stored)}))
    return file


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ poly(x, 3) * g + offset(log(t))", "poisson", {"contrasts": {"g": "contr.sum"}}),
        ("y ~ x + cut(z, 3)", "negative_binomial", {"offset": "log(t)"}),
        ("y ~ x", "negative.binomial(1.23456789)", {}),
        ("y ~ x", "tweedie(1.23456789, link.power = 0.123456789)", {}),
        ("y > 1 ~ scale(x) + g", "binomial", {"link": "cloglog", "cluster": "site"}),
        ("t ~ 0 + g + g:x", "inverse.gaussian", {}),
        ("t ~ 0", "gaussian", {}),
        ("y ~ x", "gaussian", {"survey_weights": "t"}),
        ("x > 0 ~ x + z", "binomial", {}),
        ("y ~ x + z", "gaussian", {"subset": "1:3"}),
        ("y ~ x + I(2 * x) + (1 + z | site)", "poisson", {}),
        ("y ~ poly(I(t + 2000), 2, raw = TRUE)", "gaussian", {}),
    ],
)
def test_saved_predictions_are_bitwise_identical(data, tmp_path, formula, family, options):
    fit = glm(formula, data, family, **options)
    # By default, a saturated model is an error and poly() is stored in another basis.
    data_values = "subset" in options or "poly(x" in formula
    path = fit.save(tmp_path / "model.json", data_values=data_values)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    saved = pickle.loads(pickle.dumps(load(path)))
    new = data.drop(columns="y").head(30).assign(x=lambda d: d.x.mask(d.index == 503))
    for kind in ("link", "response", "terms")[: 2 + bool(fit.terms)]:
        actual, expected = (m.predict(new, kind, "|" not in formula) for m in (saved, fit))
        assert actual.equals(expected)
    assert_series_equal(saved.coef, fit.coef, check_exact=True)
    assert_frame_equal(saved.vcov, fit.vcov, check_exact=True)
    assert_frame_equal(saved.tidy(), fit.tidy(), check_exact=True)
    assert (saved.formula, saved.terms, saved.nobs) == (fit.formula, fit.terms, fit.nobs)
    assert_array_equal(saved.glance()["aic"], fit.aic)
    assert all(name in str(saved) for name in fit.coef.index)


def test_new_process_reproduces_predictions(data, tmp_path):
    selection = cmc("y ~ poly(x, 3) + z + g", data, "quasipoisson")
    path = selection.model.save(tmp_path / "model.json")
    script = (
        "import cmcformula, sys; model = cmcformula.load(sys.argv[1]); print(model.notes[0]);"
        "print(repr(model.predict({'x': 0.3, 'z': 1, 'g': 'c'}, 'response').item()));"
        "assert 'sklearn' not in sys.modules"
    )
    note, value = subprocess.check_output(
        [sys.executable, "-c", script, path], text=True
    ).splitlines()
    assert "selected by CMC" in note
    assert float(value) == load(path).predict({"x": 0.3, "z": 1, "g": "c"}, "response").item()
    expected = selection.predict({"x": 0.3, "z": 1, "g": "c"}, "response").item()
    assert float(value) == pytest.approx(expected, rel=1e-13)


def test_file_omits_rows_and_size_is_independent_of_row_count(data, file, tmp_path):
    text = file.read_text()
    assert "patient" not in text and "secret" not in text
    # The boundary knots are the minimum and maximum of x.
    assert {value for value in data.x if repr(value) in text} == {data.x.min(), data.x.max()}
    large_fit = glm("y ~ ns(x, 3) + g", pd.concat([data] * 100), "quasipoisson")
    assert large_fit.save(tmp_path / "many.json").stat().st_size < 1.1 * len(text)
    with pytest.raises(CmcError, match="newdata is required"):
        load(file).predict()


@pytest.mark.parametrize("term", ["rank(x)", "I(z - mean(unique(round(x, 3))))"])
def test_saving_column_values_requires_data_values(data, tmp_path, term):
    fit, path = lm(f"y ~ {term}", data), tmp_path / "model.json"
    with pytest.raises(CmcError, match="data_values=True"):
        fit.save(path)
    assert not path.exists()
    assert_series_equal(load(fit.save(path, data_values=True)).predict(data), fit.predict())


def test_unique_levels_and_breaks_do_not_require_data_values(data, tmp_path):
    formula = "y ~ factor(site, levels = unique(site)) + cut(x, unique(quantile(x)), include = T)"
    fit = lm(formula, data)
    assert_series_equal(load(fit.save(tmp_path / "m.json")).predict(data), fit.predict())


def test_class_specific_predict_options_work_after_loading(data, tmp_path):
    fit, mixed = lm("y ~ x", data), lmer("y ~ x + (1 | site)", data)
    saved = load(fit.save(tmp_path / "lm.json"))
    options = {"interval": "prediction", "level": 0.9}
    assert_frame_equal(saved.predict(data, **options), fit.predict(**options))
    saved = load(mixed.save(tmp_path / "mixed.json"))
    average = mixed.coef.iloc[0] + mixed.coef.iloc[1] * data.x
    for model in (mixed, saved):
        np.testing.assert_allclose(model.predict(data[["x"]], random=False), average)
        np.testing.assert_allclose(model.predict(data.assign(site=99)), average)


def test_unseen_levels_raise_or_yield_nan(data, file):
    fit, new = glm("y ~ ns(x, 3) + g", data, "quasipoisson"), data.head(3).assign(g=["c", "?", "c"])
    for model in (fit, load(file)):
        with pytest.raises(CmcError, match="unseen='nan'"):
            model.predict(new)
        actual = model.predict(new, unseen="nan", se_fit=True)
        assert actual.loc[501].isna().all()
        assert_frame_equal(actual.drop(501), fit.predict(new.drop(501), se_fit=True))
        with pytest.raises(CmcError, match="unseen must be"):
            model.predict(new, unseen="drop")


def test_non_estimable_new_rows_warn(data, tmp_path):
    with pytest.warns(CmcWarning, match="Aliased"):
        fit = lm("y ~ x + z + w", data.assign(w=data.x + data.z))
    saved = load(fit.save(tmp_path / "model.json"))
    with pytest.warns(CmcWarning, match="1 of the new rows"):
        saved.predict({"x": [1, 1], "z": [2, 2], "w": [3, 4]})


def test_load_requires_but_does_not_call_user_functions(data, tmp_path):
    fit = lm("y ~ twice(x)", data, functions={"twice": lambda x: 2 * x})
    path = fit.save(tmp_path / "model.json")
    with pytest.raises(CmcError, match=r"user-defined 'twice'.*functions="):
        load(path)
    load(path, functions={"twice": pytest.fail})
    saved = load(path, functions={"twice": lambda x: 2 * x})
    assert_series_equal(saved.predict(data), fit.predict())


def test_save_rejects_array_offsets_and_user_defined_classes(data, tmp_path):
    class UserDefinedGlm(GLM):
        pass

    with pytest.raises(CmcError, match="offset was passed as an array"):
        lm("y ~ x", data, offset=data.t.to_numpy()).save(tmp_path / "model.json")
    with pytest.raises(CmcError, match="is a user-defined class"):
        glm("t ~ x", data, UserDefinedGlm(resolve_family("Gamma"))).save(tmp_path / "model.json")


def test_corrupted_file_raises_or_predicts_identically(data, file):
    text, expected = file.read_bytes(), load(file).predict(data.head(), se_fit=True)
    rng, rejected_count = np.random.default_rng(0), 0
    for index in rng.integers(len(text) - 2, size=150).tolist():
        for corrupted in (
            text[:index],
            text[:index] + rng.choice([b"7", b"\xff"]) + text[index + 1 :],
        ):
            file.write_bytes(corrupted)
            try:
                saved = load(file)
            except CmcError:
                rejected_count += 1
            else:
                assert_frame_equal(saved.predict(data.head(), se_fit=True), expected)
    assert rejected_count > 280


def test_reformatted_json_loads(file):
    expected, stored = load(file).coef, json.loads(file.read_text())
    text = json.dumps(stored, sort_keys=True, indent="\t", ensure_ascii=False).replace(".0,", ",")
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_series_equal(load(file).coef, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(format_version=FORMAT_VERSION + 1), "newer.*upgrade"),
        (lambda s: s.update(format_version="1"), "damaged"),
        (lambda s: s.pop("format"), "not a saved model"),
        (lambda s: s.pop("design"), "damaged"),
        (lambda s: s.pop("withheld"), "damaged"),
        (lambda s: s.update(withheld=["unknown"]), "damaged"),
        (lambda s: s["coefficients"].pop(), "damaged"),
        (lambda s: s["coefficients"][1].update(column=99), "damaged"),
        (lambda s: s["covariance"][2].pop(), "damaged"),
        (lambda s: s["model"].update({"class": "os.system"}), "damaged"),
        (lambda s: s["model"].update(link="logit"), "damaged"),
        (lambda s: s["design"].update(response="__import__('os')"), "damaged"),
    ],
)
def test_inconsistent_file_raises_cmc_error(file, change, message):
    with pytest.raises(CmcError, match=message):
        load(edit_model_file(file, change))


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"[" * 10**6, pickle.dumps({}), b'{"a": 1}'], ids=len
)
def test_non_model_files_raise_cmc_error(tmp_path, content):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(CmcError, match="not a saved model"):
        load(tmp_path / "other")


def test_failed_save_preserves_existing_file(data, file, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    original_bytes = file.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(CmcError, match="No space"):
        lm("y ~ z", data).save(file)
    assert file.read_bytes() == original_bytes and list(file.parent.iterdir()) == [file]


@pytest.mark.skipif(os.name != "posix", reason="checks POSIX modes and symbolic links")
def test_overwriting_preserves_permissions_and_symlinks(data, file):
    link = file.with_name("latest.json")
    link.symlink_to(file)
    file.chmod(0o640)
    lm("y ~ z", data).save(link)
    assert load(file).terms == ("z",) and file.stat().st_mode & 0o777 == 0o640


def test_invalid_paths_raise_cmc_error(data, tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "model.json", None):
        for call in (lm("y ~ x", data).save, load):
            with pytest.raises(CmcError, match="path"):
                call(path)
