"""The methods paragraph states when a selection replaced an indefinite multi-way covariance."""

import numpy as np
import pandas as pd
import pytest

from cmcformula import cmc


def compute_two_way_covariance(data):
    x = np.column_stack([np.ones(len(data)), data.a, data.b])
    scores = pd.DataFrame(
        np.linalg.pinv(x).T * (data.y - x @ np.linalg.pinv(x) @ data.y).values[:, None]
    )
    total = 0
    for sign, keys in ((1, data.firm), (1, data.year), (-1, [data.firm, data.year])):
        sums = scores.groupby(keys).sum().to_numpy()
        total += sign * len(sums) / (len(sums) - 1) * sums.T @ sums
    return total


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
def test_fallback_is_stated_only_if_tested_block_is_indefinite():
    actual, expected = [], []
    for seed in range(10):
        data = pd.DataFrame(np.random.default_rng(seed).normal(size=(25, 3)), columns=[*"yab"])
        data["firm"], data["year"] = np.divmod(np.arange(25), 5)
        methods = str(cmc("y ~ a + b", data, cluster="firm + year").methods())
        actual.append("sum of the one-way covariances" in methods)
        expected.append(np.linalg.eigvalsh(compute_two_way_covariance(data)[1:, 1:])[0] < 0)
    assert actual == expected
    assert set(expected) == {True, False}
