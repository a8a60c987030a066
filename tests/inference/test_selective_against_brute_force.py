"""Adjusted intervals and tests equal those from every rival and a grid over the shift."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle.hybrid import GRID, GridInference, choose_models, compute_residual_squares
from scipy import stats

from cmcformula import CMC, cmc
from cmcformula.likelihoods import quadratic
from cmcformula.selection import rivals

N = 120


def make_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, 4)) + 0.9 * rng.normal(size=(N, 1))
    data = pd.DataFrame(x, columns=list("abcd")).assign(f=rng.choice(list("pqr"), N))
    eta = 0.3 * data.a - 0.2 * data.b + 0.1 * data.c**2 + 0.35 * data.a * (data.f == "q")
    noise = rng.normal(size=N) * np.exp(data.b / 4)
    binary = (2 * eta + rng.logistic(size=N) > 0).astype(int)
    return data.assign(y=eta + noise, binary=binary, group=np.arange(N) // 2)


def build_matrix(data, terms):
    """Build columns with the span of `terms`; they may be linearly dependent."""
    dummies, columns = pd.get_dummies(data.f).to_numpy(float), [np.ones(N)]
    for term in terms:
        if term.startswith("poly"):
            columns.append(np.vander(data.c, int(term[-2]) + 1))
        elif term in ("f", "a:f"):
            columns.append(dummies[:, 1:] if term == "f" else dummies * data[["a"]].to_numpy())
        else:
            columns.append(data.eval(term.removeprefix("I").replace(":", "*")))
    return np.column_stack(columns)


def list_models(selection, data):
    matrices = [build_matrix(data, terms) for terms in selection.models()]
    return matrices, np.array([np.linalg.matrix_rank(x) for x in matrices])


def compare_row(row, expected, error):
    limits = (np.array([row.conf_low, row.conf_high]) - row.estimate) / error
    assert_allclose(limits, expected.compute_limits(0.05), atol=0.02)
    if abs(statistic := row.estimate / error) < 5:
        assert row.p_value == pytest.approx(expected.compute_p_value(statistic), rel=0.02)


def find_unchanged(choices, matrices, chosen):
    """Return the mask of the `choices` whose span is that of the matrix `chosen`."""
    rank = np.linalg.matrix_rank
    is_same = [rank(x) == rank(np.hstack([x, chosen])) == rank(chosen) for x in matrices]
    return np.array(is_same)[choices]


LEAST_SQUARES_CASES = [
    ("a + b + c + d", {}, "cmc"),
    ("a + b + c + d", {}, "cp"),
    ("a + b + c + f", {}, "adjr2"),
    ("a * f + b + c", {}, "f"),
    ("a * f + b + poly(c, 2)", {"contrasts": {"f": "contr.sum"}}, "aic"),
    ("a * f + b + c", {"hierarchy": "none"}, "bic"),
    ("a + b + I(a + b) + c + f", {}, "aic"),
    ("a + b + c + d + f", {"groups": [["b", "d"]], "max_terms": 3}, "aic"),
    ("a + b + c + d + f", {"keep": ["f"], "exclusive": [["c", "d"]]}, "aic"),
]


@pytest.mark.filterwarnings("ignore::cmcformula.errors.AliasingWarning")
@pytest.mark.parametrize(("seed", "case"), list(enumerate(LEAST_SQUARES_CASES)))
def test_least_squares_equals_reselection_on_shifted_responses(seed, case):
    (right, options, name), data = case, make_data(seed)
    criterion = {"cmc": CMC(), "f": CMC(region="f")}.get(name, name)
    selection = cmc(f"y ~ {right}", data, criteria=[criterion], **options)
    (matrices, ranks), fit, df = list_models(selection, data), selection.model, selection.df
    x, full = fit.model_matrix().loc[:, fit.coef.notna()], selection.full
    sigma, inverse = np.sqrt(max(fit.dispersion, full.dispersion)), np.linalg.pinv(x)

    def build_expected(direction, region_df):
        rss = compute_residual_squares(matrices, data.y, sigma * direction)
        lr, scaled = N * np.log(rss / full.deviance), (rss - full.deviance) / full.dispersion
        statistic, penalties, cutoff = {
            "cmc": (lr, None, stats.chi2.median(df)),
            "f": (scaled, None, df * stats.f.median(df, full.df_residual)),
            "aic": (lr, 2 * ranks, None),
            "bic": (lr, np.log(N) * ranks, None),
            "cp": (scaled, 2 * ranks, None),
            "adjr2": (np.log(rss), -np.log(N - ranks), None),
        }[name]
        choices = choose_models(statistic, ranks, penalties, cutoff)
        return GridInference(find_unchanged(choices, matrices, x), region_df, full.df_residual)

    for row, weights in zip(selection.tidy().dropna().itertuples(), inverse, strict=True):
        norm = np.linalg.norm(weights)
        compare_row(row, build_expected(weights / norm, df), sigma * norm)
    if "f" in fit.terms:
        weights = inverse[x.columns.str.startswith("f")]
        projection = np.linalg.pinv(weights) @ weights @ data.y
        norm = np.linalg.norm(projection)
        expected = build_expected(projection / norm, df + ("keep" in options))
        actual = selection.test_terms().loc["f", "p_value"]
        assert actual == pytest.approx(expected.compute_p_value(norm / sigma, 2), rel=0.02)


@pytest.mark.parametrize("name", ["cmc", "aic"])
def test_logistic_equals_actual_ratios_plus_quadratic_changes(name, either_engine):
    data = make_data(3)
    selection = cmc("binary ~ a + b + c + d + f", data, "binomial", criteria=[name])
    (matrices, ranks), x = list_models(selection, data), selection.model.model_matrix().to_numpy()
    fits = [sm.Logit(data.binary, matrix).fit(disp=0) for matrix in (*matrices, x)]
    lr, chosen = np.array([2 * (max(f.llf for f in fits) - f.llf) for f in fits[:-1]]), fits[-1]
    roots = np.sqrt(chosen.predict() * (1 - chosen.predict()))
    response = roots * (x @ chosen.params) + chosen.resid_response / roots
    weighted = [matrix * roots[:, None] for matrix in matrices]
    covariance = chosen.cov_params().to_numpy()
    for index, row in enumerate(selection.tidy().itertuples()):
        direction = roots * (x @ covariance[index]) / row.std_error
        squares = compute_residual_squares(weighted, response, direction)
        changes = squares - squares[:, np.abs(GRID) < 0.001].mean(axis=1, keepdims=True)
        penalties, cutoff = (2 * ranks, None) if name == "aic" else (None, stats.chi2.median(7))
        choices = choose_models(lr[:, None] + changes, ranks, penalties, cutoff)
        compare_row(row, GridInference(find_unchanged(choices, matrices, x), 7), row.std_error)


@pytest.mark.parametrize("name", ["cmc", "aic"])
def test_clustered_equals_reselection_on_shifted_full_estimates(name, monkeypatch):
    monkeypatch.setattr(quadratic, "CORRELATION_VARIANCE", 0)
    data, n_clusters = make_data(4), N // 2
    selection = cmc("y ~ a + b + c + d + f", data, cluster="group", criteria=[name])
    (matrices, ranks), x = list_models(selection, data), selection.model.model_matrix().to_numpy()
    full_x = build_matrix(data, "abcdf")
    full = sm.OLS(data.y.to_numpy(), full_x).fit(
        cov_type="cluster", cov_kwds={"groups": data.group}
    )
    whitener = np.linalg.inv(np.linalg.cholesky(covariance := full.cov_params()))
    whitened = [whitener @ np.linalg.lstsq(full_x, matrix)[0] for matrix in matrices]
    cutoff, projections = 7 * stats.f.median(7, n_clusters - 7), np.linalg.lstsq(x, full_x)[0]
    for row, weights in zip(selection.tidy().itertuples(), projections, strict=True):
        variance = weights @ covariance @ weights
        error = max(row.std_error, np.sqrt(variance * (n_clusters - 1) / (n_clusters - 7)))
        direction = whitener @ covariance @ weights * error / variance
        wald = compute_residual_squares(whitened, whitener @ full.params, direction)
        wald *= (n_clusters - 7) / (n_clusters - 1)
        choices = choose_models(wald, ranks, 2 * ranks if name == "aic" else None, cutoff)
        compare_row(
            row, GridInference(find_unchanged(choices, matrices, x), 7, n_clusters - 7), error
        )


@pytest.mark.parametrize(
    ("right", "options"),
    [
        ("a * f + b + poly(c, 3) + d", {}),
        ("(a + b + c)^2 + f", {"hierarchy": "weak"}),
        ("0 + a:f + a:factor(binary) + b + c", {}),
        ("a + b + c + d + f", {"ordered": [["d", "c", "b"]], "groups": [["a", "f"]]}),
        ("a + b + c + d + f", {"exclusive": [["a", "c", "d"]], "max_size": 3}),
    ],
)
def test_nearby_rivals_are_admissible_and_approximate_all_rivals(right, options, monkeypatch):
    def collect_results():
        selection = cmc(f"y ~ {right}", make_data(1), criteria=["aic"], **options)
        return selection, selection.tidy().dropna()

    expected = collect_results()[1]
    monkeypatch.setattr(rivals, "MAX_ENUMERATED_MODELS", 0)
    project_models, models = rivals.Rivals._project_models, []
    monkeypatch.setattr(
        rivals.Rivals, "_project_models", lambda s, m: models.extend(m) or project_models(s, m)
    )
    selection, actual = collect_results()
    labels = set(map(selection._selector.space.get_labels, models))
    assert labels and labels <= set(selection.models())
    for limit in ("conf_low", "conf_high"):
        assert_allclose((actual[limit] - expected[limit]) / expected.std_error, 0, atol=0.15)


def test_pairing_only_cheapest_moves_approximates_all_rivals(monkeypatch):
    def compute_table():
        return cmc("y ~ (a + b + c + d)^2", make_data(2), hierarchy="none").tidy("aic")

    monkeypatch.setattr(rivals, "MAX_ENUMERATED_MODELS", 1024)
    expected = compute_table()
    monkeypatch.setattr(rivals, "MAX_ENUMERATED_MODELS", 0)
    monkeypatch.setattr(rivals, "_MAX_PAIRED_MOVES", 8)
    for limit in ("conf_low", "conf_high"):
        assert_allclose(
            (compute_table()[limit] - expected[limit]) / expected.std_error, 0, atol=0.3
        )
