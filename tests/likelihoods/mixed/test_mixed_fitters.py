"""Compare the mixed-model fitters with dense linear algebra and a dense reference fitter."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from oracle.mixed import RANDOM_PARTS, draw_problem
from scipy import stats

from cmcformula.likelihoods.glm.families.links import LINKS
from cmcformula.likelihoods.mixed.bounds import build_grid
from cmcformula.likelihoods.mixed.fitting.laplace import LaplaceFitter
from cmcformula.likelihoods.mixed.fitting.linear import LinearMixedFitter
from cmcformula.likelihoods.mixed.random_effects import elimination
from cmcformula.likelihoods.mixed.random_effects.structure import RandomStructure, RandomTermArrays


def build_random_terms(case):
    data = case.data
    return [
        RandomTermArrays(data[g].to_numpy(), data[x].to_numpy(float))
        for g, x in RANDOM_PARTS[case.random_part]
    ]


def build_fitter(case, x):
    y, w, offset = (case.data[name].to_numpy(float) for name in "ywo")
    if case.family == "gaussian":
        return LinearMixedFitter(x, y - offset, w, build_random_terms(case))
    if case.family == "poisson":
        saturated = stats.poisson.logpmf(y, y) @ w
    else:
        saturated = stats.binom.logpmf(np.round(w * y), w, y).sum()
    rows = SimpleNamespace(y=y, weights=w, offset=offset, terms=build_random_terms(case))
    return LaplaceFitter(x, rows, LINKS[case.link], saturated)


def generate_groupings(kind, rng, n=900):
    fine, other = rng.integers(300, size=n), rng.integers(6, size=n)
    return {
        "one": [fine],
        "nested": [fine // 30, fine, fine // 3],
        "crossed": [other, fine],
        "crossed with their interaction": [other, fine // 30, 6 * (fine // 30) + other],
        "crossed within blocks": [fine, fine // 2 * 2 + other % 2, fine // 2],
    }[kind]


@pytest.mark.parametrize("max_dense_entries", [0, 10**9])
@pytest.mark.parametrize(
    "kind", ["one", "nested", "crossed", "crossed with their interaction", "crossed within blocks"]
)
def test_block_elimination_matches_dense_linear_algebra(kind, max_dense_entries, monkeypatch):
    monkeypatch.setattr(elimination, "_MAX_DENSE_ENTRIES", max_dense_entries)
    monkeypatch.setattr(elimination, "_CHUNK_ENTRIES", 100_000)
    rng = np.random.default_rng(0)
    terms = [
        RandomTermArrays(codes, rng.normal(size=(len(codes), 1 + i % 2)))
        for i, codes in enumerate(generate_groupings(kind, rng), 1)
    ]
    structure = RandomStructure(terms)
    layout, blocks = structure.layout, structure.sum_by_cell(structure.z[:, None] * structure.z)
    dense, index = np.eye(layout.size), (layout.positions[:, None], layout.positions)
    np.add.at(dense, index, blocks)
    system, rhs = layout.factorise_system(blocks), rng.normal(size=(2, layout.size))
    assert system.logdet == pytest.approx(np.linalg.slogdet(dense)[1])
    np.testing.assert_allclose(system.solve_system(rhs) @ dense, rhs, atol=1e-10)
    np.testing.assert_allclose(
        system.compute_inverse_blocks(), np.linalg.inv(dense)[index], atol=1e-10
    )


@pytest.mark.parametrize("seed", range(30))
def test_fit_matches_dense_reference(seed):
    case = draw_problem(seed)
    x = case.build_basis(tuple(case.columns))
    estimate = build_fitter(case, x).fit_columns(np.arange(x.shape[1]))
    assert estimate.converged
    assert estimate.loss == pytest.approx(case.compute_min_loss(x), abs=1e-5)


def make_bimodal_data(seed, n_groups=40, size=3):
    """Return x, y and g with a positive within-group and a negative between-group slope."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(n_groups), size)
    between, within = rng.normal(size=n_groups)[g], 0.3 * rng.normal(size=len(g))
    y = 2 * within - between + rng.uniform(0.15, 0.5) * rng.normal(size=len(g))
    x = np.column_stack([np.ones(len(g)), between + within, between, rng.normal(size=len(g))])
    return x, y, g


def compute_dense_profile(x, y, g, ratios):
    same_group = (g[:, None] == g).astype(float)
    values, vectors = np.linalg.eigh(same_group)
    losses = []
    for ratio in ratios:
        scaled = vectors.T @ np.column_stack([x, y]) / np.sqrt(1 + ratio * values)[:, None]
        rss = np.linalg.qr(scaled, "r")[-1, -1] ** 2
        losses.append(
            len(y) * (np.log(2 * np.pi * rss / len(y)) + 1) + np.log1p(ratio * values).sum()
        )
    return np.array(losses)


def test_bimodal_fit_reaches_global_optimum():
    ratios, is_large_ratio = np.append(0, np.geomspace(1e-3, 1e4, 400)), set()
    for seed in range(8):
        x, y, g = make_bimodal_data(seed)
        losses, ones = compute_dense_profile(x[:, :2], y, g, ratios), np.ones((len(y), 1))
        is_large_ratio.add(ratios[losses.argmin()] > 5)
        # A second grouping factor cannot lower the likelihood, and exercises the general code path.
        for terms in (
            [RandomTermArrays(g, ones)],
            [RandomTermArrays(g, ones), RandomTermArrays(np.arange(len(y)) % 2, ones)],
        ):
            model = LinearMixedFitter(x, y, np.ones(len(y)), terms)
            assert model.minimise_loss(np.arange(2)).value <= losses.min() + 1e-6
    assert is_large_ratio == {False, True}


@pytest.mark.parametrize("factor_count", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_grid_lower_bound_is_valid_and_tight(seed, factor_count):
    x, y, g = make_bimodal_data(seed)
    ones, n = np.ones((len(y), 1)), len(y)
    terms = [RandomTermArrays(g, ones), RandomTermArrays(np.arange(n) % 7, ones)][:factor_count]
    model = LinearMixedFitter(x, y, np.random.default_rng(seed).uniform(0.5, 2, n), terms)
    points = build_grid(model, True)
    factors = [point.objective.factor for point in points]
    for mask in itertools.product([False, True], repeat=3):
        columns = np.flatnonzero([True, *mask])
        rss = [np.linalg.qr(factor[:, [*columns, -1]], "r")[-1, -1] ** 2 for factor in factors]
        bound = (n * np.log(rss) + [point.shift for point in points]).min()
        loss = model.fit_columns(columns).loss
        assert bound <= loss + 1e-8
        assert bound > loss - 1.5 or not all(mask)


def test_fit_is_accurate_for_large_group_variance():
    rng = np.random.default_rng(1)
    g, x = np.repeat(np.arange(20), 5), np.column_stack([np.ones(100), rng.normal(size=100)])
    y = 1e6 * rng.normal(size=20)[g] + x[:, 1] + rng.normal(size=100)
    estimate = LinearMixedFitter(x, y, np.ones(100), [RandomTermArrays(g, x[:, :1])]).fit_columns(
        np.arange(2), True
    )
    # In the limit the groups are fixed effects. Differences of cross-products would keep 4 digits.
    coef, rss, *_ = np.linalg.lstsq(np.column_stack([x[:, 1], np.eye(20)[g]]), y)
    assert estimate.coef[1] == pytest.approx(coef[0], rel=1e-7)
    assert estimate.sigma == pytest.approx(np.sqrt(rss[0] / 79), rel=1e-6)
    assert estimate.components[0].covariance[0, 0] == pytest.approx(coef[1:].var(ddof=1), rel=1e-5)
