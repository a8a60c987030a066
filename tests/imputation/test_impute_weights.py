"""Imputation of the parts of a sample whose rows have frequency or zero weights."""

import numpy as np
import pandas as pd
import pytest

from cmcformula import cmc
from cmcformula.imputation import imputer

OPTIONS = {"weights": "n", "na_action": "impute", "seed": 1, "m": 2, "n_jobs": 1}


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 120
    x, z = rng.normal(size=(2, row_count))
    columns = {"y": rng.random(row_count) < 1 / (1 + np.exp(-x)), "z": z}
    columns |= {"x": np.where(rng.random(row_count) < 0.3, np.nan, x)}
    return pd.DataFrame(columns | {"n": rng.integers(2, 6, row_count)})


@pytest.fixture
def training_counts(monkeypatch):
    """The number of cases that each run of the chains is fitted to."""
    counts, run_chains = [], imputer.run_chains

    def record_count(problem, rows, is_training, *arguments):
        counts.append(is_training.sum())
        return run_chains(problem, rows, is_training, *arguments)

    monkeypatch.setattr(imputer, "run_chains", record_count)
    return counts


def test_fold_imputation_omits_held_out_cases(data, training_counts):
    selection = cmc("y ~ x + z", data, "binomial", **OPTIONS)
    training_counts.clear()
    selection.cross_validate(2, seed=1)
    assert set(training_counts) == {data.n.sum() // 2, (data.n.sum() + 1) // 2}


def test_holdout_parts_share_no_cases_or_imputations(data, training_counts):
    selection = cmc("y ~ x + z", data, "binomial", holdout=0.3, **OPTIONS)
    held_out_count = round(0.3 * data.n.sum())
    assert set(training_counts[1:]) == {held_out_count, data.n.sum() - held_out_count}
    fits = selection.full, selection.select(size=2)
    first, second = (fit.imputations[0].model_matrix()["x"] for fit in fits)
    shared = first.index.intersection(second.index).intersection(data.index[data.x.isna()])
    assert (first[shared] != second[shared]).mean() > 0.5


def test_holdout_accepts_incomplete_rows_of_zero_weight(data):
    data = data.assign(n=1 * (data.index % 5 > 0))
    selection = cmc("y ~ x + z", data, "binomial", holdout=0.5, **OPTIONS)
    assert selection.nobs + selection.model.nobs == data.n.sum()
