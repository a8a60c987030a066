"""The level and power of `Fit.check_assumptions`, and the uniformity of quantile residuals.

Run ``python tests/simulations/assumption_tests.py REPLICATES [SCENARIO_PREFIX...]``. Each line has
the fraction of data sets in which each test rejects at 5%. "uniform" is the Kolmogorov-Smirnov
test of the quantile residuals, which estimated parameters make conservative.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import special, stats

from cmcformula import CmcWarning, coxph, glm, glmer, lmer, polr


def fit_counts(
    rng, n=200, mean=2.0, theta=None, inflation=0.0, family="poisson", trials=0, width=2,
    group_size=0, sd=0.7, term="(1 | g)",
):  # fmt: skip
    """Counts with a gamma frailty of shape `theta`, and a fraction `inflation` set to zero."""
    data = pd.DataFrame(rng.normal(size=(n, width))).add_prefix("x")
    eta, rhs = np.log(mean) + 0.5 * data.x0 - 0.3 * data.x1, " + ".join(data)
    if group_size:
        data["g"], data["h"] = np.arange(n) // group_size, rng.integers(n // group_size, size=n)
        effects = sd * rng.normal(size=(2, n))
        eta += effects[0, data.g] + ("| h" in term) * effects[1, data.h]
        eta += ("(x0 |" in term) * effects[1, data.g] * data.x0 / 2
        rhs += f" + {term}"
    rate = np.exp(eta) * (rng.gamma(theta, 1 / theta, n) if theta else 1)
    y = rng.binomial(trials, rate / (1 + rate)) if trials else rng.poisson(rate)
    data["y"] = y * (rng.random(n) >= inflation)
    response, family = (f"cbind(y, {trials} - y)", "binomial") if trials else ("y", family)
    return (glmer if "|" in rhs else glm)(f"{response} ~ {rhs}", data, family)


def fit_linear_mixed(rng):
    data = pd.DataFrame({"x": rng.normal(size=600), "g": np.arange(600) // 2})
    return lmer(
        "y ~ x + (1 | g)", data.assign(y=rng.normal(data.x + 2 * rng.normal(size=300)[data.g]))
    )


def build_predictors(rng, n, cluster_size=1, rare=0.5):
    """Each row is repeated `cluster_size` times, which is the strongest possible dependence."""
    data = pd.DataFrame(
        {"a": rng.normal(size=n), "b": rng.normal(size=n), "f": rng.random(n) < rare}
    )
    return data.assign(g=range(n)), np.arange(n).repeat(cluster_size)


def fit_ordinal(rng, n=300, cuts=(-1, 0, 1), change=0.0, cluster_size=1, rare=0.5):
    """The latent error's scale is exp(`change` * f), which makes the odds not proportional."""
    data, rows = build_predictors(rng, n, cluster_size, rare)
    latent = data.a + 0.5 * data.f + np.exp(change * data.f) * rng.logistic(size=n)
    data["y"] = np.searchsorted(cuts, latent)
    return polr("y ~ a + b + f", data.iloc[rows], **{"cluster": "g"} if cluster_size > 1 else {})


def fit_cox(rng, n=200, change=0.0, cluster_size=1, is_survey=False):
    """The Weibull shape is exp(`change` * f), which makes the hazards not proportional."""
    data, rows = build_predictors(rng, n, cluster_size)
    time = rng.exponential(np.exp(-0.5 * data.a)) ** np.exp(-change * data.f)
    censoring, options = rng.exponential(2, n), {"cluster": "g"} if cluster_size > 1 else {}
    data = data.assign(
        time=np.minimum(time, censoring), event=time < censoring, w=rng.uniform(1, 20, n)
    )
    options |= {"survey_weights": "w"} if is_survey else {}
    return coxph("Surv(time, event) ~ a + b + f", data.iloc[rows], **options)


negative_binomial = partial(fit_counts, family="negative_binomial")
# The model is true in each of these.
NULL_SCENARIOS = {
    "poisson": fit_counts,
    "poisson, mean 0.05": partial(fit_counts, n=1000, mean=0.05),
    "poisson, mean 8": partial(fit_counts, mean=8),
    "poisson, 40 rows for 8 slopes": partial(fit_counts, n=40, width=8),
    "poisson, a fixed effect for 4 rows": partial(fit_counts, group_size=4, term="factor(g)"),
    "binomial, 5 trials": partial(fit_counts, mean=1, trials=5),
    "binomial, rare": partial(fit_counts, mean=0.02, trials=5),
    "negative binomial": partial(negative_binomial, theta=1),
    "negative binomial, mean 0.3": partial(negative_binomial, n=500, mean=0.3, theta=1),
    "negative binomial, mean 30": partial(negative_binomial, mean=30, theta=0.7),
    "mixed poisson": partial(fit_counts, group_size=10),
    "mixed poisson, mean 0.3 in threes": partial(fit_counts, n=900, mean=0.3, group_size=3, sd=1),
    "mixed poisson, mean 2 in pairs": partial(fit_counts, n=900, group_size=2, sd=1),
    "mixed poisson, crossed": partial(fit_counts, group_size=10, term="(1 | g) + (1 | h)"),
    "mixed poisson, slopes": partial(fit_counts, group_size=10, term="(x0 | g)"),
    "mixed binomial": partial(fit_counts, n=400, mean=0.3, trials=5, group_size=4, sd=1),
    "mixed linear": fit_linear_mixed,
    "ordinal": fit_ordinal,
    "ordinal, sparse": partial(fit_ordinal, n=100, cuts=(-3, -1, 1, 3.5), rare=0.1),
    "ordinal, a rare third category": partial(fit_ordinal, n=100, cuts=(0, 3.5), rare=0.1),
    "ordinal, 20 categories": partial(fit_ordinal, cuts=np.linspace(-4, 4, 19)),
    "ordinal, clustered": partial(fit_ordinal, n=100, cluster_size=3),
    "cox": fit_cox,
    "cox, clustered": partial(fit_cox, n=60, cluster_size=3),
    "cox, survey": partial(fit_cox, is_survey=True),
}
ALTERNATIVE_SCENARIOS = {
    "power: poisson, theta 4": partial(fit_counts, theta=4),
    "power: poisson, mean 0.3, theta 1": partial(fit_counts, n=500, mean=0.3, theta=1),
    "power: poisson, 15% extra zeros": partial(fit_counts, inflation=0.15),
    "power: binomial, theta 2": partial(fit_counts, mean=1, trials=5, theta=2),
    "power: negative binomial, 20% extra zeros": partial(
        negative_binomial, mean=5, theta=3, inflation=0.2
    ),
    "power: mixed poisson, theta 4": partial(fit_counts, group_size=10, theta=4),
    "power: mixed poisson, 15% extra zeros": partial(fit_counts, group_size=10, inflation=0.15),
    "power: ordinal": partial(fit_ordinal, change=0.7),
    "power: cox": partial(fit_cox, change=0.7),
    "power: cox, clustered": partial(fit_cox, change=0.7, cluster_size=3),
}
SCENARIOS = NULL_SCENARIOS | ALTERNATIVE_SCENARIOS


def compute_rejection_rates(name, replicate_count):
    """Return the fraction of p-values below 0.05 for each test in scenario `name`."""
    rng, rows = np.random.default_rng(list(name.encode())), []
    with warnings.catch_warnings(action="ignore", category=CmcWarning):
        for _ in range(replicate_count):
            fit = SCENARIOS[name](rng)
            rows.append(fit.check_assumptions()["p_value"].to_dict())
            if "cox" not in name and "clustered" not in name:
                uniform = special.ndtr(fit.residuals("quantile", seed=rng))
                rows[-1]["uniform"] = stats.kstest(uniform, "uniform", method="asymp").pvalue
    return (pd.DataFrame(rows) < 0.05).mean()


if __name__ == "__main__":
    for scenario in SCENARIOS:
        if scenario.startswith(tuple(sys.argv[2:]) or ""):
            rates = compute_rejection_rates(scenario, int(sys.argv[1]))
            print(
                f"{scenario:45}",
                *(f"{test} {rate:.3f} " for test, rate in rates.items()),
                flush=True,
            )
