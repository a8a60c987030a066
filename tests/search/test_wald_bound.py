import numpy as np
import pytest

from cmcformula.search.tree.wald import to_deviance_increase, to_wald_cost


@pytest.mark.parametrize("kappa", [0, 1e-6, 0.05, 0.7, 30])
def test_wald_cost_round_trip_bounds_deviance_increase_tightly(kappa):
    for increase in np.geomspace(1e-6, 1e5, 60):
        assert (
            increase * (1 - 1e-9)
            <= to_deviance_increase(to_wald_cost(increase, kappa), kappa)
            <= 1.02 * increase
        )
