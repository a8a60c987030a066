"""Enumeration of the models below a cutoff. A cutoff just above a loss tests every lower bound."""

import numpy as np
import pytest
from oracle.checks import OracleChecker, run_selection
from oracle.free import build_free_problem, find_best_subsets
from oracle.problems import draw_problem, find_seed

from cmcformula.search import enumerate_minimal_models, enumerate_models

pytestmark = pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")

CONCAVE_FAMILIES = [
    "gaussian", "binomial", "poisson", "binomial(link='probit')", "binomial(link='cloglog')",
    "Gamma", "Gamma(link='inverse')", "tweedie(1.5", "negative_binomial(2", "inverse.gaussian",
    "inverse.gaussian(link='inverse')", "poisson(link='sqrt')", "binomial(link='log')",
]  # fmt: skip


class EnumerationCase:
    """A seeded SearchProblem, with the oracle's loss for each admissible model."""

    def __init__(self, kind, family):
        problem = draw_problem(find_seed(kind, family))
        self.checker = OracleChecker(problem)
        selector = run_selection(problem, **problem.constraints)._selector
        self.problem, self._labels = selector.problem, selector.space.get_labels
        self.models = self.checker.models
        self.loss = self.checker.min_loss[self.models]
        self.size = self.checker.subsets.size[self.models]
        self.tolerance = self.checker.compute_tolerance(self.loss)

    def encode_masks(self, pool):
        assert pool.is_complete
        return sorted(self.checker.subsets.encode_mask(self._labels(units)) for units in pool.units)


@pytest.mark.parametrize("kind", ["collinear", "totals", "outliers", "duplicated"])
@pytest.mark.parametrize("family", [*CONCAVE_FAMILIES[:3], "negative_binomial"])
def test_all_and_minimal_models_below_cutoff_match_oracle(compiled, kind, family):
    case = EnumerationCase(kind, family)
    ordered = np.sort(case.loss)
    middle = ordered[len(ordered) // 4 : -len(ordered) // 4]
    gap_index = np.diff(middle).argmax()
    cutoff = middle[gap_index : gap_index + 2].mean()
    expected = case.models[case.loss < cutoff].tolist()
    pool = enumerate_models(case.problem, np.full(99, cutoff), time_limit=None, n_jobs=1)
    assert case.encode_masks(pool) == expected
    minimal = [a for a in expected if not any(b != a and a & b == b for b in expected)]
    pool = enumerate_minimal_models(case.problem, cutoff, time_limit=None, n_jobs=1)
    assert case.encode_masks(pool) == minimal


@pytest.mark.parametrize("kind", ["collinear", "separated", "outliers"])
@pytest.mark.parametrize("family", CONCAVE_FAMILIES[1:])
def test_lower_bounds_prune_no_model_below_cutoff(compiled, kind, family):
    case = EnumerationCase(kind, family)
    for quantile in (0, 0.3, 0.7):
        cutoffs = np.full(case.size.max() + 1, -np.inf)
        for size in np.unique(case.size):
            upper_bounds = (case.loss + case.tolerance)[case.size == size]
            cutoffs[size] = np.quantile(upper_bounds, quantile, method="lower")
        required = case.models[case.loss + case.tolerance <= cutoffs[case.size]]
        pool = enumerate_models(case.problem, cutoffs, time_limit=None, n_jobs=1)
        assert set(required.tolist()) <= set(case.encode_masks(pool))


@pytest.mark.parametrize("rho", [0.3, 0.9])
@pytest.mark.parametrize(("family", "p"), [("gaussian", 15), ("binomial", 9)])
@pytest.mark.parametrize("seed", range(4))
def test_best_model_is_not_pruned_at_tight_cutoff(compiled, seed, family, p, rho):
    problem = build_free_problem(seed, family, p, rho)
    cutoffs = find_best_subsets(problem)[0] * (1 + 1e-9)
    pool = enumerate_models(
        run_selection(problem)._selector.problem, cutoffs, time_limit=None, n_jobs=1
    )
    assert sorted(pool.size) == list(range(p + 1))
