"""Ordinal and multinomial losses, and a generator of their responses."""

import numpy as np
from scipy import special

INFINITE_THRESHOLD = 1e30


def _compute_cloglog_log_cdf(z):
    return np.where(z < -30, z, np.log(-np.expm1(-np.exp(z))))


# By link: the log CDF, log survival function, log density and derivative of the log density at z.
DISTRIBUTIONS = {
    "logit": lambda z: (
        special.log_expit(z),
        special.log_expit(-z),
        special.log_expit(z) + special.log_expit(-z),
        -np.tanh(z / 2),
    ),
    "probit": lambda z: (
        special.log_ndtr(z),
        special.log_ndtr(-z),
        -(z**2) / 2 - np.log(2 * np.pi) / 2,
        -z,
    ),
    "cloglog": lambda z: (
        _compute_cloglog_log_cdf(z),
        -np.exp(z),
        z - np.exp(z),
        -np.expm1(z.clip(max=50)),
    ),
}


def build_ordinal_loss(x, y, weights, offset, link):
    """Return a function (thresholds, slopes) -> (-loglik, gradient, Hessian), and a start point."""
    level_count = y.max() + 1
    upper_design, lower_design = (np.c_[np.eye(level_count + 1)[k, 1:-1], -x] for k in (y + 1, y))
    shifts = (
        np.where(y == level_count - 1, INFINITE_THRESHOLD, 0) - offset,
        np.where(y == 0, -INFINITE_THRESHOLD, 0) - offset,
    )

    def evaluate_loss(coef):
        a, b = upper_design @ coef + shifts[0], lower_design @ coef + shifts[1]
        (cdf_a, sf_a, pdf_a, slope_a), (cdf_b, sf_b, pdf_b, slope_b) = map(
            DISTRIBUTIONS[link], (a, b)
        )
        large, small = np.where(b > 0, sf_b, cdf_a), np.where(b > 0, sf_a, cdf_b)
        log_prob = large + np.log(-np.expm1(small - large))
        upper_ratio, lower_ratio = np.exp(pdf_a - log_prob), np.exp(pdf_b - log_prob)
        scores = upper_ratio[:, None] * upper_design - lower_ratio[:, None] * lower_design
        curvature = (upper_design.T * (weights * upper_ratio * slope_a)) @ upper_design
        curvature -= (lower_design.T * (weights * lower_ratio * slope_b)) @ lower_design
        return -weights @ log_prob, -weights @ scores, (scores.T * weights) @ scores - curvature

    return evaluate_loss, np.r_[np.linspace(-1, 1, level_count + 1)[1:-1], np.zeros(x.shape[1])]


def build_multinomial_loss(x, y, weights):
    level_count, width = y.max() + 1, x.shape[1]
    observed = np.eye(level_count)[y]
    # The gradient of each level's linear predictor minus that of the observed level, by row.
    contrasts = np.einsum("ikl,ij->iklj", (np.eye(level_count) - observed[:, None])[:, :, 1:], x)
    contrasts = contrasts.reshape(len(y), level_count, (level_count - 1) * width)

    def evaluate_loss(coef):
        eta = contrasts @ coef
        log_normalizer = np.logaddexp.reduce(eta, axis=1)
        probability = np.exp(eta - log_normalizer[:, None])[:, :, None]
        mean = (probability * contrasts).sum(axis=1)
        factor = (
            np.sqrt(probability * weights[:, None, None]) * (contrasts - mean[:, None])
        ).reshape(len(y) * level_count, -1)
        return weights @ log_normalizer, weights @ mean, factor.T @ factor

    return evaluate_loss, np.zeros(contrasts.shape[2])


def draw_response(rng, family, x):
    """Return level codes for 2 to 5 levels, some of them rare."""
    n, level_count = len(x), rng.choice([2, 3, 3, 4, 5])
    shape = x.shape[1], 1 if family == "ordinal" else level_count
    slopes = rng.normal(size=shape) * (rng.random((shape[0], 1)) < 0.6)
    eta = x @ slopes * rng.choice([0.2, 0.6, 1.5, 10])
    if family == "ordinal":
        latent = eta[:, 0] + rng.logistic(size=n)
        return np.searchsorted(np.quantile(latent, np.sort(rng.random(level_count - 1))), latent)
    return (eta + rng.normal(size=level_count) + rng.gumbel(size=(n, level_count))).argmax(axis=1)
