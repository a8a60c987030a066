"""The GLM fitter reaches the maximum on hard problems, with SciPy as the reference."""

import math
import pickle
from decimal import Decimal

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from cmcformula import CmcError, CmcWarning
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.glm.families.simulation import GlmSimulator
from cmcformula.likelihoods.glm.fitting.fitter import fit_glm
from cmcformula.likelihoods.negative_binomial.fitter import fit_with_theta
from cmcformula.likelihoods.rows import Rows

INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": lambda eta: eta,
    "sqrt": np.square,
    "inverse": np.reciprocal,
}


def fit_arrays(x, y, family, weights=None, offset=None):
    family, n = resolve_family(family), len(y)
    weights = np.ones(n) if weights is None else weights
    offset = np.zeros(n) if offset is None else offset
    fitter = fit_with_theta if family.estimates_theta else fit_glm
    return fitter(x, family.build_observations(Rows(np.asarray(y, float), weights, offset)), family)


def compute_reference_deviance(name, y, mu):
    if name == "binomial":
        return 2 * (special.rel_entr(y, mu) + special.rel_entr(1 - y, 1 - mu)).sum()
    if name == "poisson":
        return 2 * special.kl_div(y, mu).sum()
    return 2 * (y / mu - 1 - np.log(y / mu)).sum()


def generate_hard_problem(rng, name):
    """Return x and y with few rows, heavy tails, a rare dummy and a strong logit or log signal."""
    n = rng.choice([12, 40])
    x = np.c_[np.ones(n), rng.standard_t(3, (n, 2)), np.arange(n) < 3]
    eta = np.clip(x @ rng.normal(size=4) * rng.choice([0.5, 2]), -5, 4)
    if name == "binomial":
        return x, 1.0 * (rng.random(n) < special.expit(eta))
    return x, 1.0 * rng.poisson(np.exp(eta)) if name == "poisson" else rng.gamma(2, np.exp(eta))


@pytest.mark.parametrize(
    ("name", "link"),
    [("binomial", link) for link in ("logit", "probit", "cloglog", "log", "identity")]
    + [("poisson", link) for link in ("log", "identity", "sqrt")]
    + [("Gamma", link) for link in ("inverse", "log")],
)
def test_deviance_is_no_worse_than_slsqp(name, link):
    rng = np.random.default_rng(1)
    lower, upper = resolve_family(name, link).eta_range
    for _ in range(8):
        x, y = generate_hard_problem(rng, name)
        actual = fit_arrays(x, y, f"{name}({link})")

        def compute_deviance(coef, x=x, y=y):
            eta = np.clip(x @ coef, lower + 1e-13, upper - 1e-13)
            return np.nan_to_num(
                compute_reference_deviance(name, y, INVERSE_LINKS[link](eta)), nan=1e9, posinf=1e9
            )

        domain_constraint = optimize.LinearConstraint(x, lower, upper)
        start = [np.clip(0, lower + 0.5, upper - 0.5), 0, 0, 0]
        with np.errstate(all="ignore"):
            reference = optimize.minimize(
                compute_deviance,
                start,
                method="SLSQP",
                constraints=[domain_constraint] if np.isfinite([lower, upper]).any() else [],
                options={"ftol": 1e-12, "maxiter": 150},
            )
            assert_allclose(compute_deviance(actual.coef), actual.deviance, 1e-6, 1e-7)
        assert actual.converged
        assert lower <= actual.eta.min() and actual.eta.max() <= upper
        assert (
            domain_constraint.residual(reference.x)[0].min() < -1e-9
            or actual.deviance < reference.fun + 1e-6
        )


@pytest.mark.parametrize("family", ["binomial", "binomial(cauchit)", "poisson"])
def test_separated_rows_match_linear_program(family):
    rng, separated_count = np.random.default_rng(2), 0
    for _ in range(40):
        x, y = generate_hard_problem(rng, family.partition("(")[0])
        recession_sign = np.where(y == 0, -1.0, family != "poisson")
        is_boundary, m = recession_sign != 0, np.count_nonzero(recession_sign)
        lp_result = optimize.linprog(
            np.r_[np.zeros(4), -np.ones(m)],
            np.c_[-x[is_boundary] * recession_sign[is_boundary, None], np.eye(m)],
            np.zeros(m),
            np.c_[x[~is_boundary], np.zeros((len(y) - m, m))],
            np.zeros(len(y) - m),
            [(None, None)] * 4 + [(0, 1)] * m,
        )
        expected = np.flatnonzero(is_boundary)[lp_result.x[4:] > 0.5]
        separation = fit_arrays(x * [1, 1e6, 1e-6, 1], y, family).separation
        assert list(np.flatnonzero(separation.rows) if separation else []) == list(expected)
        separated_count += separation is not None
    assert 5 < separated_count < 35


def test_separated_fit_has_deviance_of_remaining_rows():
    x = np.c_[np.ones(8), [1, 1, 0, 0, 0, 0, 0, 0]]
    y = np.array([0, 0, 3, 1, 4, 1, 5, 0])
    assert_allclose(
        fit_arrays(x, y, "poisson").deviance,
        compute_reference_deviance("poisson", y[2:], 14 / 6),
        1e-12,
    )
    assert fit_arrays(x, x[:, 1], "binomial(cauchit)").deviance == 0


def test_extreme_rows_are_not_flagged_as_separated():
    x = np.c_[np.ones(8), [-900, -2, -1, 0.1, -0.1, 1, 2, 900]]
    estimate = fit_arrays(x, [0, 0, 0, 0, 1, 1, 1, 1], "binomial")
    assert estimate.separation is None
    assert_allclose(
        estimate.coef, fit_arrays(x[1:-1], [0, 0, 0, 1, 1, 1], "binomial").coef, 1e-3, 1e-6
    )


@pytest.mark.parametrize("size", [10, 3000])
def test_large_offset_deviance_is_not_clipped(size):
    rng = np.random.default_rng(3)
    x, offset = np.c_[np.ones(30), rng.normal(size=30)], size * rng.normal(size=30)
    sign = rng.choice([-1.0, 1.0], 30)

    def compute_deviance(coef):
        return 2 * np.logaddexp(0, -sign * (x @ coef + offset)).sum()

    best = optimize.minimize(compute_deviance, [0.1, 0.1], method="Nelder-Mead", tol=1e-9).fun
    assert_allclose(fit_arrays(x, sign > 0, "binomial", offset=offset).deviance, best, 1e-7)


@pytest.mark.parametrize("family", ["gaussian(log)", "inverse.gaussian(log)", "quasipoisson"])
@pytest.mark.parametrize("unit", [1e-12, 1e-6, 1e9])
def test_fit_is_equivariant_to_response_scale(family, unit):
    rng = np.random.default_rng(4)
    x = np.c_[np.ones(40), rng.normal(size=40)]
    y = rng.gamma(5, np.exp(0.3 * x[:, 1]))
    expected = fit_arrays(x, y, family).coef + np.array([np.log(unit), 0])
    assert_allclose(fit_arrays(x, y * unit, family).coef, expected, atol=1e-4)


def test_gaussian_log_link_accepts_nonpositive_responses():
    x = np.c_[np.ones(6), [0, 0, 0, 1, 1, 1]]
    estimate = fit_arrays(x, [-1, 0, 4, 2, 3, 4], "gaussian(log)")
    assert_allclose(estimate.coef, [0, np.log(3)], atol=1e-5)
    assert not estimate.on_boundary
    estimate = fit_arrays(x, [2, 3, 4, -3, 0, 1], "gaussian(log)")
    assert_allclose(estimate.deviance, 12)
    assert estimate.on_boundary


def test_fit_avoids_local_optimum_near_r_start():
    x, y = np.c_[np.ones(6), range(6)], np.array([12, 8, 19, -2, 1, -2])

    def compute_deviance(coef):
        return ((y - 1 / (x @ coef)) ** 2).sum()

    # R's start converges to deviance 544. The reference is the optimum with positive means, which
    # excludes fits across the pole.
    best = optimize.brute(compute_deviance, [(0.01, 0.5), (0, 0.3)], Ns=30)
    assert_allclose(fit_arrays(x, y, "gaussian(inverse)").deviance, compute_deviance(best), 1e-6)


def test_boundary_maximum_is_found_and_flagged():
    estimate = fit_arrays(np.c_[np.ones(4), range(4)], [0, 0, 3, 9], "poisson(identity)")
    assert_allclose(estimate.coef, [0, 2], atol=1e-6)
    assert estimate.on_boundary


def test_infeasible_means_raise_cmc_error():
    with pytest.raises(CmcError, match="no coefficients give every row a valid mean"):
        fit_arrays(np.array([[-1.0], [1.0], [2.0]]), [1, 2, 3], "Gamma")


@pytest.mark.parametrize("theta", [0.05, 2, 300])
def test_theta_and_coefficients_jointly_maximise_likelihood(theta):
    rng = np.random.default_rng(5)
    x = np.c_[np.ones(80), rng.normal(size=80)]
    y = rng.negative_binomial(theta, theta / (theta + np.exp(5 + x[:, 1] / 2)))

    def compute_neg_loglik(values):
        size, mu = np.exp(values[2]), np.exp(x @ values[:2])
        return -stats.nbinom.logpmf(y, size, size / (size + mu)).sum()

    best = optimize.minimize(
        compute_neg_loglik, [5, 0.5, np.log(theta)], method="Nelder-Mead", tol=1e-8
    )
    estimate = fit_arrays(x, y, "negative_binomial")
    assert_allclose(estimate.loglik, -best.fun, 1e-9)
    assert_allclose([*estimate.coef, np.log(estimate.theta)], best.x, atol=1e-3)


def test_underdispersed_counts_have_the_poisson_likelihood():
    y = [4, 5, 5, 6, 5, 4, 6]
    estimate = fit_arrays(np.ones((7, 1)), y, "negative_binomial")
    assert estimate.theta == 1e8
    assert_allclose(estimate.loglik, stats.poisson.logpmf(y, 5).sum(), atol=1e-6)


@pytest.mark.parametrize("closeness", [1, 2**-13])
def test_tall_ill_conditioned_designs_are_accurate(closeness):
    rng = np.random.default_rng(6)
    z = np.round(64 * rng.normal(size=(5000, 2))) / 64  # so that the change of basis is exact
    y = rng.poisson(np.exp(z @ [0.3, 0.2]))
    basis_change = np.array([[1, 2e4, 0], [0, 1, 1024], [0, 0, 1024 * closeness]])
    x = np.c_[np.ones(5000), z]
    expected = sm.GLM(y, x, sm.families.Poisson()).fit()
    estimate = fit_arrays(np.c_[x @ basis_change, z[:, 0]][:, : 3 + (closeness == 1)], y, "poisson")
    assert estimate.rank == 3
    assert_allclose(estimate.deviance, expected.deviance, 1e-10)
    assert_allclose(basis_change @ estimate.coef[:3], expected.params, 1e-5, 1e-6)
    direct = fit_arrays(x @ basis_change, y, "poisson")
    inverse = np.linalg.inv(basis_change)
    assert_allclose(direct.root @ direct.root.T, inverse @ expected.cov_params() @ inverse.T, 1e-3)


@pytest.mark.parametrize(
    ("family_spec", "expected"),
    [
        ("gamma", 'Gamma(link = "inverse")'),
        ("inverse_gaussian", 'inverse.gaussian(link = "1/mu^2")'),
        ("quasi_poisson()", 'quasipoisson(link = "log")'),
        ("binomial(link = probit)", 'binomial(link = "probit")'),
        ("MASS::negative.binomial(2, 'sqrt')", 'negative_binomial(2, link = "sqrt")'),
        ("tweedie(1.5)", 'tweedie(1.5, link = "log")'),
        ("tweedie(var.power = 1.2, link.power = -0.2)", 'tweedie(1.2, link = "mu^-0.2")'),
        (sm.families.Poisson, 'poisson(link = "log")'),
        (sm.families.InverseGaussian(), 'inverse.gaussian(link = "1/mu^2")'),
        (sm.families.Binomial(sm.families.links.Cauchy()), 'binomial(link = "cauchit")'),
        (sm.families.NegativeBinomial(alpha=0.25), 'negative_binomial(4, link = "log")'),
        (sm.families.Tweedie(var_power=1.3), 'tweedie(1.3, link = "log")'),
    ],
)
def test_resolve_family_accepts_aliases(family_spec, expected):
    family = resolve_family(family_spec)
    assert str(family) == expected
    assert resolve_family(expected) == family == pickle.loads(pickle.dumps(family))


@pytest.mark.parametrize(
    ("family", "link", "message"),
    [
        ("poison", None, "did you mean 'poisson'"),
        ("binomial", "probbit", "did you mean 'probit'"),
        ("poisson", "logit", "its links are log, identity, sqrt"),
        ("binomial(logit)", "probit", "given twice"),
        ("tweedie", None, "needs its variance power"),
        ("tweedie(0.5)", None, "at least 1"),
        ("negative_binomial(-1)", None, "theta must be positive"),
        ("negative_binomial(alpha=1)", None, "no argument 'alpha'"),
        ("poisson(log, 2)", None, "too many arguments"),
        ("poisson(", None, "cannot parse"),
        (None, None, "family must be a name"),
    ],
)
def test_invalid_family_raises_cmc_error(family, link, message):
    with pytest.raises(CmcError, match=message):
        resolve_family(family, link)


def test_statmod_tweedie_syntax_without_link_warns():
    with pytest.warns(CmcWarning, match="takes the log link"):
        assert resolve_family("tweedie(var.power=1.5)").link.name == "log"


@pytest.mark.parametrize(
    ("name", "dispersion", "weight"),
    [
        ("gaussian", 2, 4),
        ("binomial", 1, 10),
        ("quasibinomial", 3, 10),
        ("poisson", 1, 1),
        ("quasipoisson", 3, 2),
        ("negative_binomial(0.8)", 1, 1),
        ("Gamma", 0.5, 2),
        ("inverse.gaussian", 0.5, 2),
        ("tweedie(1.4)", 2, 2),
    ],
)
def test_drawn_responses_have_family_mean_and_variance(name, dispersion, weight):
    family, mu, rng = resolve_family(name), np.full(100_000, 0.4), np.random.default_rng(7)
    truth = Rows(mu, np.full_like(mu, weight), 0 * mu)
    y = GlmSimulator(family, dispersion).draw_response(truth, rng).y
    expected = [0.4, dispersion * family.variance(mu)[0] / weight]
    assert_allclose([y.mean(), y.var()], expected, 0.03)


def compute_log_factorial(count):
    """Return log(count!) to about 15 decimals, by Stirling's series at count + 100."""
    z = count + 100
    series = (z + Decimal("0.5")) * z.ln() - z + 1 / (12 * z) - 1 / (360 * z**3) + 1 / (1260 * z**5)
    return series + Decimal(math.tau).ln() / 2 - math.prod(count + i for i in range(1, 101)).ln()


@pytest.mark.parametrize("size", [3, 50, 3e9, 1e13])
@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
def test_loglik_is_accurate_for_large_counts(name, size):
    rng = np.random.default_rng(8)
    y = rng.poisson(size * (np.ones(30) if name == "poisson" else rng.gamma(2, 0.5, 30)))
    estimate = fit_arrays(np.ones((30, 1)), y, name)
    mu, expected = Decimal(y.mean()), 0
    for count in map(Decimal, y.tolist()):
        expected += count * mu.ln() - compute_log_factorial(count)
        if estimate.theta is None:
            expected -= mu
        else:
            theta = Decimal(estimate.theta)
            expected += compute_log_factorial(count + theta - 1) - compute_log_factorial(theta - 1)
            expected += theta * theta.ln() - (count + theta) * (mu + theta).ln()
    assert_allclose(estimate.loglik, float(expected), rtol=0, atol=1e-6)


@pytest.mark.parametrize("rate", [1e-8, 1e-12])
def test_tiny_proportions_match_poisson_fit(rate):
    rng = np.random.default_rng(9)
    x = np.c_[np.ones(40), rng.normal(size=40)]
    y = rng.gamma(5, np.exp(0.3 * x[:, 1]))
    expected = sm.GLM(y, x, sm.families.Poisson()).fit(scale="X2", tol=1e-12)
    estimate = fit_arrays(x, y * rate, "quasibinomial")
    assert_allclose(estimate.coef - [np.log(rate), 0], expected.params, atol=1e-4)
    assert_allclose(estimate.deviance / rate, expected.deviance, 1e-5)
    assert_allclose(estimate.dispersion / rate, expected.scale, 1e-4)
    assert estimate.converged
