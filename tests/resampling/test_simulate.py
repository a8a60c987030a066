"""Compare `simulate` with closed forms and a brute force."""

import numpy as np
import pandas as pd
import pytest
from oracle.enumeration import fit_least_squares_subsets
from pandas.testing import assert_frame_equal
from scipy import stats

from cmcformula import CMC, CmcError, CmcWarning, Penalty, glm, simulate


def test_every_metric_matches_brute_force():
    x = np.random.default_rng(0).normal(size=(40, 4))
    coef, runs, rows = [1.0, 0.5, 0, 0], 30, []
    mu = 2 + x @ coef
    for rng in np.random.default_rng(7).spawn(runs):
        y = rng.normal(mu, 1.5)
        fits = [
            (residuals @ residuals, set(np.flatnonzero(mask)), y - residuals)
            for mask, residuals in zip(*fit_least_squares_subsets(x, y), strict=True)
        ]
        best = [min(fit for fit in fits if len(fit[1]) == size) for size in range(5)]
        _, terms, fitted = min(best, key=lambda fit: 40 * np.log(fit[0]) + 2 * len(fit[1]))
        rows.append(
            {
                "false_active": len(terms & {2, 3}) / 2,
                "false_inactive": len({0, 1} - terms) / 2,
                "exact": terms == {0, 1},
                "kl_risk": ((mu - fitted) ** 2).sum() / (2 * 2.25),
                "mean_size": len(terms),
                "true_in_ml_set": best[2][1] == {0, 1},
                "ml_set_holds_active": all(fit[1] >= {0, 1} for fit in best[2:]),
            }
        )
    result = simulate(x, coef, intercept=2, dispersion=2.25, runs=runs, seed=7, criteria="aic")
    for name, values in pd.DataFrame(rows, dtype=float).items():
        assert values.std() > 0
        assert result.loc["AIC", name] == pytest.approx(values.mean())
        assert result.loc["AIC", f"{name}_se"] == pytest.approx(stats.sem(values))
    assert result.loc["AIC", ["answered", "separated", "unproven"]].tolist() == [runs, 0, 0]


def test_false_active_rates_match_asymptotic_values():
    """With strong signals, a term is selected if its chi-squared exceeds the penalty c."""
    criteria = [CMC(0.9), CMC(0.5), "aic", "bic"]
    result = simulate((200, 12), [1] * 6 + [0] * 6, runs=200, seed=1, criteria=criteria)
    # Each inactive term's F statistic has about 192 residual degrees of freedom.
    exact = [stats.f.sf(192 * np.expm1(c / 200), 1, 192) for c in (2, np.log(200))]
    noise = np.sort(np.random.default_rng(0).chisquare(1, (20000, 6)), axis=1).cumsum(axis=1)
    cmc_rates = [(noise * 200 / 190 > stats.chi2.isf(alpha, 13)).mean() for alpha in (0.9, 0.5)]
    assert (abs(result.false_active - [*cmc_rates, *exact]) < 3 * result.false_active_se).all()
    assert (result.false_inactive == 0).all()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("binomial", {}),
        ("binomial", {"weights": np.full(300, 5), "link": "probit"}),
        ("poisson", {"offset": np.linspace(0, 2, 300)}),
        ("Gamma", {"link": "log", "dispersion": 0.3}),
        ("quasipoisson", {"dispersion": 3, "intercept": 2}),
        ("negative_binomial", {"theta": 2}),
    ],
)
def test_true_model_kl_risk_is_half_the_coefficient_count(family, options):
    result = simulate(
        (300, 2), [0.5, -0.3], family, keep=["x1", "x2"], runs=50, seed=0, criteria="bic", **options
    ).iloc[0]
    assert abs(result.kl_risk - 3 / 2) < 3 * result.kl_risk_se < 0.6
    assert result.exact == 1
    assert np.isnan(result.false_active)


def test_simulate_accepts_formulas_factors_and_fitted_coefficients():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": list("abc") * 100, "x": rng.normal(size=300), "z": rng.random(300)})
    data["y"] = 2 * (data.g == "b") + data.x + data.x**2 + rng.normal(size=300)
    true_coef = glm("y ~ g + poly(x, 2)", data).coef.rename(
        lambda name: name.replace(", 2)", ", 4)")
    )
    result = simulate(
        data, true_coef, formula="y ~ g * z + poly(x, 4)", runs=10, seed=0, criteria=CMC(gamma=0.7)
    ).iloc[0]
    assert result[["exact", "mean_size", "true_in_ml_set"]].tolist() == [1, 4, 1]


def test_inadmissible_true_model_warns():
    with pytest.warns(CmcWarning, match=r"true model \(x1:x2\) violates"):
        result = simulate((100, 2), {"x1:x2": 3}, formula="~ .^2", runs=3, seed=0, criteria="bic")
    assert result.loc["BIC", ["exact", "false_active", "true_in_ml_set"]].tolist() == [0, 1, 0]


def test_rho_matches_equivalent_user_defined_design():
    root = np.linalg.cholesky(0.6 ** abs(np.subtract.outer(range(4), range(4))))
    options = {"coef": [0.3, 0, 0.3, 0], "runs": 10, "seed": 2}
    expected = simulate(lambda rng: (root @ rng.standard_normal((4, 50))).T, **options)
    assert_frame_equal(simulate((50, 4), rho=0.6, **options), expected)


def test_seeded_results_are_independent_of_n_jobs():
    serial, parallel = (
        simulate((80, 4), [1, 0.4, 0, 0], "poisson", runs=12, seed=4, n_jobs=n_jobs)
        for n_jobs in (1, 3)
    )
    assert_frame_equal(serial, parallel, check_exact=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"design": 100}, r"design must be \(n, p\)"),
        ({"coef": [1]}, "1 values for the 2 columns"),
        ({"coef": {"X1": 1}}, "did you mean 'x1'"),
        ({"coef": [1, np.nan]}, "finite number"),
        ({"coef": {"(Intercept)": 1}, "intercept": 1}, "specified twice"),
        ({"family": "Gamma"}, "true linear predictor ranges from"),
        ({"family": "poisson", "intercept": 99}, "true linear predictor ranges from"),
        ({"family": "poisson", "dispersion": 2}, "no dispersion to set"),
        ({"family": "negative_binomial"}, "theta=2"),
        ({"rho": 1}, "rho must be"),
        ({"design": np.eye(5, 2), "rho": 0.5}, "rho applies only to design="),
        ({"family": "poisson", "weights": np.full(50, 2)}, "pass exposures as an offset"),
        ({"design": np.eye(5, 2), "rho": np.zeros(2)}, "rho applies only to design="),
        ({"coef": [1, [2, 3]]}, "coefficient of x2 must be a finite number"),
        ({"design": ([1, [2]], 3)}, "design must be"),
        ({"design": lambda rng: None}, "design must be"),
        ({"design": lambda: np.eye(5, 2)}, "must accept that one argument"),
        ({"design": lambda n: np.eye(n, 2)}, "must accept that one argument"),
        ({"criteria": []}, "criteria is empty"),
        ({"runs": 0}, "runs must be"),
    ],
)
def test_invalid_arguments_raise_cmc_error(arguments, message):
    with pytest.raises(CmcError, match=message):
        simulate(**{"design": (50, 2), "coef": [1, 0], "runs": 2, "seed": 0} | arguments)


@pytest.mark.parametrize("degree", [1, 2])
def test_true_coefficients_accept_lower_degree_polynomial(degree):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "y"])
    coef = glm(f"y ~ poly(x, {degree})", data).coef * 20
    options = {"formula": "y ~ poly(x, 3)", "runs": 3, "seed": 1, "criteria": "bic"}
    positional = simulate(data, [*coef[1:], 0, 0][:3], intercept=coef.iloc[0], **options)
    pd.testing.assert_frame_equal(simulate(data, coef, **options), positional)


def test_duplicate_penalty_labels_are_numbered_and_random_state_is_accepted():
    options = {"runs": 2, "criteria": [Penalty(float), Penalty(np.sqrt)]}
    first, second = (
        simulate((20, 2), [1, 0], seed=np.random.RandomState(1), **options) for _ in "ab"
    )
    assert list(first.index) == ["Penalty 1", "Penalty 2"] and first.equals(second)
