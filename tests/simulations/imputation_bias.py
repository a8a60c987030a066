"""Bias and coverage of na_action="impute" and of complete cases, with values missing at random.

Usage: python tests/simulations/imputation_bias.py REPLICATES [SCENARIO ...]

Whether a predictor is missing depends on the response. The bias is the mean difference from the
fit to the original data, with no value removed, and coverage is that of the true coefficient by 95%
intervals.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from cmcformula import CmcWarning, clogit, coxph, glm, lm, lmer, polr

ROW_COUNT = 400
GROUP_SIZE = 8


class Scenario(NamedTuple):
    fit: Callable
    formula: str
    draw_response: Callable  # (data, rng) -> (response, the score that missingness depends on)
    incomplete: tuple[str, ...]
    coefficients: dict[str, float]


def make_normal_sampler(compute_mean):
    def draw_response(data, rng):
        return (y := compute_mean(data) + rng.normal(size=len(data))), y

    return draw_response


def compute_additive_mean(data):
    return 0.7 * data.x + 0.5 * data.z + 1.0 * (data.f == "b") - 1.0 * (data.f == "c")


def draw_binary_response(data, rng):
    y = 1 * (rng.random(len(data)) < expit(compute_additive_mean(data)))
    return y, y * data.z


def draw_ordinal_response(data, rng):
    y = np.digitize(compute_additive_mean(data) + rng.logistic(size=len(data)), [-1, 0, 1])
    return y, y


def draw_count_response(data, rng):
    y = rng.poisson(np.exp(compute_additive_mean(data)))
    return y, np.log1p(y)


def draw_time_response(data, rng):
    time = rng.exponential(np.exp(-compute_additive_mean(data)))
    return time, -np.log(np.minimum(time, data.end))


def draw_matched_response(data, rng):
    utility = 0.7 * data.x + 0.5 * data.z + rng.gumbel(size=len(data))
    y = 1 * (utility == utility.groupby(data.matched_set).transform("max"))
    return y, y * data.z


fit_clustered = partial(lm, cluster="g")
ADDITIVE = {"x": 0.7, "fb": 1.0, "fc": -1.0}
SCENARIOS = {
    "linear": Scenario(
        lm, "y ~ x + z + f", make_normal_sampler(compute_additive_mean), ("x", "f"), ADDITIVE
    ),
    "logistic": Scenario(
        partial(glm, family="binomial"), "y ~ x + z + f", draw_binary_response, ("x", "f"), ADDITIVE
    ),
    "poisson": Scenario(
        partial(glm, family="poisson"), "y ~ x + z + f", draw_count_response, ("x", "f"), ADDITIVE
    ),
    "ordinal": Scenario(polr, "y ~ x + z + f", draw_ordinal_response, ("x", "f"), ADDITIVE),
    "cox": Scenario(
        coxph, "Surv(pmin(y, end), y < end) ~ x + z + f", draw_time_response, ("x", "f"), ADDITIVE
    ),
    "clogit": Scenario(
        clogit, "y ~ x + z + strata(matched_set)", draw_matched_response, ("x",), {"x": 0.7}
    ),
    "log": Scenario(
        lm, "y ~ log(w) + z", make_normal_sampler(lambda d: d.x + d.z), ("w",), {"log(w)": 1.0}
    ),
    "interaction": Scenario(
        lm,
        "y ~ x * f + z",
        make_normal_sampler(lambda d: compute_additive_mean(d) - 1.0 * d.x * (d.f == "b")),
        ("x", "f"),
        {"x": 0.7, "x:fb": -1.0},
    ),
    "quadratic": Scenario(
        lm,
        "y ~ x + I(x^2) + z",
        make_normal_sampler(lambda d: 0.5 * d.x**2 + 0.5 * d.z),
        ("x",),
        {"I(x^2)": 0.5},
    ),
    "mixed": Scenario(
        lmer,
        "y ~ x + z + f + size + (1 | g)",
        make_normal_sampler(lambda d: compute_additive_mean(d) + d["size"] + 1.5 * d.intercept),
        ("x", "f", "size"),
        ADDITIVE | {"size": 1.0},
    ),
    "slopes": Scenario(
        lmer,
        "y ~ x + z + (x | g)",
        make_normal_sampler(lambda d: (0.7 + 0.7 * d.slope) * d.x + 0.5 * d.z + d.intercept),
        ("x",),
        {"x": 0.7},
    ),
    "cluster": Scenario(
        fit_clustered,
        "y ~ x + z + f",
        make_normal_sampler(lambda d: compute_additive_mean(d) + d.intercept),
        ("x", "f"),
        ADDITIVE,
    ),
}


def draw_data(scenario, rng, row_count=ROW_COUNT):
    """Return a complete data set, and a copy with about 30% of each incomplete column missing."""
    g = np.arange(row_count) // GROUP_SIZE
    size, intercept, slope, shift = rng.normal(size=(4, g.max() + 1))[:, g]
    z, noise = rng.normal(size=(2, row_count))
    if scenario.fit not in (lmer, clogit, fit_clustered):
        shift = rng.normal(size=row_count)
    x = 0.5 * z + 0.7 * noise + 0.5 * shift
    utilities = np.outer(z, [0, 0.5, -0.5]) + rng.gumbel(size=(row_count, 3))
    data = pd.DataFrame({"x": x, "z": z, "w": np.exp(x), "g": g, "size": size})
    data = data.assign(
        f=np.array(list("abc"))[utilities.argmax(axis=1)], matched_set=data.index // 4
    )
    data = data.assign(intercept=intercept, slope=slope, end=rng.exponential(3, row_count))
    data["y"], score = scenario.draw_response(data, rng)
    score = pd.Series((score - score.mean()) / score.std())
    incomplete = data.copy()
    for name in scenario.incomplete:
        is_missing = rng.random(row_count) < expit(1.5 * score - 1.2)
        if name == "size":
            means = score.groupby(g).mean().to_numpy()
            is_missing = (rng.random(len(means)) < expit(1.5 * means - 1.2))[g]
        incomplete[name] = data[name].mask(is_missing)
    return data, incomplete


def run_scenario(name, replicate_count, row_count=ROW_COUNT, **options):
    """Return the bias and coverage of each coefficient, by method."""
    scenario, records = SCENARIOS[name], []
    for seed in range(replicate_count):
        data, incomplete = draw_data(scenario, np.random.default_rng(seed), row_count)
        fit_data = partial(scenario.fit, scenario.formula)
        with warnings.catch_warnings(action="ignore", category=CmcWarning):
            original = fit_data(data)
            imputed = fit_data(incomplete, na_action="impute", seed=seed, **options)
            fits = {"original": original, "complete": fit_data(incomplete), "imputed": imputed}
        for method, fit in fits.items():
            intervals = fit.confint(method="wald")
            for term, truth in scenario.coefficients.items():
                low, high = intervals.loc[term]
                bias = fit.coef[term] - original.coef[term]
                records.append((method, term, bias, low < truth < high))
    table = pd.DataFrame(records, columns=["method", "term", "bias", "coverage"])
    return table.groupby(["term", "method"]).mean().unstack()


if __name__ == "__main__":
    for name in sys.argv[2:] or SCENARIOS:
        print(name, run_scenario(name, int(sys.argv[1])).round(3), sep="\n", flush=True)
