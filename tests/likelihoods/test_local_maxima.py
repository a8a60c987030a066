"""A user-defined likelihood uses monotonicity pruning only if it sets `has_one_maximum`."""

import numpy as np
import pandas as pd
import pytest

from cmcformula import Estimate, Likelihood, cmc

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")


class LocalMaxima(Likelihood):
    """Least squares, except that the fit of the last two columns reaches a higher maximum."""

    name = "multimodal"

    def fit(self, x, start=None):
        coef = np.linalg.lstsq(x, self.obs.y)[0]
        is_higher = x[0, 1:].tolist() == [6, 7]
        return Estimate(coef=coef, loglik=1e5 * is_higher - ((self.obs.y - x @ coef) ** 2).sum())

    def covariance(self, x, estimate):
        return np.linalg.inv(x.T @ x)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x = np.vstack([np.arange(8), rng.normal(size=(39, 8))])
    return pd.DataFrame(x).add_prefix("x").assign(y=5 * x[:, :3].sum(axis=1) + rng.normal(size=40))


def test_search_finds_submodel_with_higher_loglik_than_its_supersets(data):
    table = cmc("y ~ .", data, LocalMaxima()).ml_set
    assert table.proven.all() and table.terms[2] == ("x6", "x7")


def test_declaring_one_maximum_enables_pruning(data):
    fitted_widths = []

    class Concave(LocalMaxima):
        has_one_maximum = True

        def fit(self, x, start=None):
            fitted_widths.append(x.shape[1])
            return super().fit(x + 1)

    assert cmc("y ~ .", data, Concave()).ml_set.proven.all()
    assert len(fitted_widths) < 2**7


def test_an_unfinished_search_reports_no_lr_bound(data):
    data = data.join(pd.DataFrame(np.random.default_rng(1).normal(size=(40, 12))).add_prefix("z"))
    table = cmc("y ~ .", data, LocalMaxima(), time_limit=0).ml_set
    assert not table.proven.all() and np.isneginf(table.lr_bound[~table.proven]).all()
