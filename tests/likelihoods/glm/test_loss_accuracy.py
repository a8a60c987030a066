"""The fitter's row losses keep their relative accuracy in the tails and for huge counts."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import special

from cmcformula.likelihoods.glm.families.parsing import resolve_family

HALF = Decimal("0.5")
EXACT_LOSSES = {
    "poisson": lambda y, mu: mu - y - y * (mu / y).ln(),
    "Gamma(log)": lambda y, mu: y / mu - 1 + (mu / y).ln(),
    "inverse.gaussian(log)": lambda y, mu: HALF * (y - mu) ** 2 / (y * mu**2),
    "tweedie(1.5)": lambda y, mu: 2 * (y.sqrt() - mu.sqrt()) ** 2 / mu.sqrt(),
    "negative_binomial(2)": lambda y, mu: (y + 2) * ((mu + 2) / (y + 2)).ln() - y * (mu / y).ln(),
}


@np.errstate(all="ignore")
def compute_losses(text, y, eta):
    family = resolve_family(text)
    half_deviance = family.make_half_deviance(np.full(len(eta), y))
    return next(half_deviance(family.link, eta))


@pytest.mark.parametrize("y", [1e-8, 3.0, 1e12])
@pytest.mark.parametrize("text", EXACT_LOSSES)
def test_losses_match_decimal_arithmetic(text, y):
    residuals = np.array([1e-5, 1e-3, 0.03, 0.1, 0.2, 1, 30])
    eta = np.log(y) + np.r_[residuals, -residuals]
    with localcontext(prec=80):
        expected = [float(EXACT_LOSSES[text](Decimal(y), Decimal(e).exp())) for e in eta]
    # At the smallest residual, the rounding error of log(y) alone is 4e-10 of the loss.
    np.testing.assert_allclose(compute_losses(text, y, eta), expected, rtol=2e-9)


@pytest.mark.parametrize(
    ("link", "log_cdf"), [("logit", special.log_expit), ("probit", special.log_ndtr)]
)
def test_binomial_losses_are_exact_in_both_tails(link, log_cdf):
    magnitudes = np.geomspace(1e-3, 1e100, 5000)  # more than one block of rows
    eta = np.r_[magnitudes, -magnitudes]
    for y, sign in (1.0, 1), (0.0, -1):
        actual = compute_losses(f"binomial({link})", y, eta)
        np.testing.assert_allclose(actual, -log_cdf(sign * eta), rtol=1e-12, atol=1e-300)
