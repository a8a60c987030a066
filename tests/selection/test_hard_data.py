"""A subset of the soak test's seeds, and inputs on which a wrong model is easily marked proven."""

import numpy as np
import pandas as pd
import pytest
from oracle.checks import OracleChecker, check_problem, check_seed, run_selection
from oracle.problems import FAMILIES, KINDS, describe_seed, draw_problem
from oracle.subsets import Problem, Subsets
from support.paths import FIXTURES_DIRECTORY

from cmcformula.search.smooth import newton

DATA_DIRECTORY = FIXTURES_DIRECTORY / "hard"
# Terms, family, a size, and the minimum deviance at that size.
HARD_CASES = {
    "sparse_counts": ("x0 x1 x2 x3 x4 x5 x6", "poisson(link='log')", 4, 0.0),
    "rare_counts_factors": (
        "x0 x1 g0 g1 g2 x0:g1 g0:g1 x1:g2 x1:g1", "poisson(link='log')", 7, 59.24962,
    ),
    "far_value": ("x0 x1 x2 x3 g0 x1:g0 x2:x3 x3:g0", "binomial(link='cloglog')", 1, 78.52138),
    "curved_inverse_gaussian": (
        "x0 x1 x2 x3 x4 x5", "inverse.gaussian(link='identity')", 4, 3.62443,
    ),
    "curved_gaussian": ("x0 x1 x2 x3 x4 x5", "gaussian(link='inverse')", 1, 3303.04447),
}  # fmt: skip
# Seeds on which pruning by nesting, or by an invalid bound, gives a wrong result.
REGRESSION_SEEDS = [
    422, 465, 479, 637, 765, 809, 1008, 1024, 3247, 6054, 9521, 10727, 19329, 20070, 40347, 40412,
]  # fmt: skip


def load_hard_case(name):
    frame = pd.read_csv(DATA_DIRECTORY / f"{name}.csv")
    return Problem(frame, HARD_CASES[name][0].split(), HARD_CASES[name][1])


def format_seed_id(seed):
    return "-".join([str(seed), *describe_seed(seed)])


@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases_match_oracle(name, either_engine):
    assert check_problem(load_hard_case(name)).differences == []


@pytest.mark.parametrize("seed", [*range(100, 160), *REGRESSION_SEEDS], ids=format_seed_id)
def test_compiled_search_matches_oracle(seed, compiled):
    assert check_seed(seed).differences == []


@pytest.mark.parametrize(
    "seed", [s for s in range(17, 43) if describe_seed(s)[0] != "large"], ids=format_seed_id
)
def test_interpreted_search_matches_oracle(seed, interpreted):
    assert check_seed(seed).differences == []


@pytest.mark.parametrize(
    "seed", [s for s in range(200, 240) if describe_seed(s)[0] != "large"], ids=format_seed_id
)
def test_search_with_reused_hessian_matches_oracle(seed, interpreted, monkeypatch):
    monkeypatch.setattr(newton, "_REUSE_MIN_COLUMNS", 1)
    assert check_seed(seed).differences == []


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
def test_full_model_with_two_optima_in_theta_uses_global_optimum(compiled):
    problem = draw_problem(21456)
    checker, table = OracleChecker(problem), run_selection(problem, **problem.constraints).ml_set
    checker.check_ml_set(table, finished=True)
    assert table.proven.all() and checker.result.differences == []


def test_seeds_cover_every_kind_and_family_pair():
    pairs = set(map(describe_seed, range(len(KINDS) * len(FAMILIES))))
    assert len(pairs) == len(KINDS) * len(set(FAMILIES))


@pytest.mark.parametrize("name", HARD_CASES)
def test_oracle_finds_known_minimum(name):
    checker, (*_, size, best) = OracleChecker(load_hard_case(name)), HARD_CASES[name]
    candidates = checker.models[checker.subsets.size[checker.models] == size]
    # If the likelihood is not concave, the oracle may also find a better local optimum.
    assert np.abs(checker.min_loss[candidates] - best).min() < 1e-5
    assert checker.required_loss[candidates].min() > best - 1e-5


@pytest.mark.parametrize("kind", ["totals", "nested", "shared_level", "one_hot", "empty_cells"])
def test_oracle_exact_ranks_match_svd_ranks(kind):
    subsets = Subsets(draw_problem(KINDS.index(kind)))
    assert subsets.rank[subsets.full] == np.linalg.matrix_rank(subsets.columns)
    assert all(np.linalg.matrix_rank(subsets.columns[b]) == b.sum() for b in subsets.bases[1:])


@pytest.mark.parametrize(
    ("error_type", "changes"),
    [
        ("wrong proof", {"deviance": 1.01}),
        ("unreached", {"deviance": 0.99}),
        ("lr_bound", {"lr_bound": 1.01}),
        ("count", {"n_models": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
def test_oracle_detects_corrupted_ml_set(error_type, changes, interpreted):
    problem = Problem(
        load_hard_case("curved_gaussian").frame, ["x0", "x1", "x2"], "Gamma(link='log')"
    )
    checker, table = OracleChecker(problem), run_selection(problem).ml_set.copy()
    for column, factor in changes.items():
        table.loc[1, column] *= factor
    checker.check_ml_set(table, finished=True)
    assert [text[: len(error_type)] for text in checker.result.differences] == [error_type]
