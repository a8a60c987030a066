"""Chooses the tests of assumptions that apply to a GLM or GLMM, and formats their remedies."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cmcformula.inference.assumptions import (
    AssumptionTest,
    build_normal_test,
    compute_normal_deviate,
)
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.families.case_weights import has_integer_counts, split_weights
from cmcformula.likelihoods.glm.families.distributions import is_discrete
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.results import count_tests
from cmcformula.likelihoods.glm.results.count_tests import CountSample, Moments


def has_count_assumptions(model: Fitted, family: Family) -> bool:
    """Return whether the inference of `model` relies on a distribution of counts, not binary."""
    if model.obs.robust or not is_discrete(family) or not has_integer_counts(model):
        return False
    return family.distribution != "binomial" or bool((split_weights(model).sizes > 1.5).any())


def _compute_deviate(moments: Iterable[Moments]) -> float:
    """Convert the first of `moments` to a normal deviate, less the bias that the others show."""
    (total, variance, third_cumulant), *simulated = moments
    null_total, null_variance, _ = np.reshape(simulated, (-1, 3)).sum(axis=0)
    ratio = variance / null_variance if null_variance > 0 else 0
    return compute_normal_deviate(
        total - ratio * null_total, variance * (1 + ratio), third_cumulant
    )


def iterate_count_tests(
    model: Fitted, family: Family, samples: Sequence[CountSample], remedy: str
) -> Iterator[AssumptionTest]:
    """Yield the tests that apply to `family`. `remedy` is that of overdispersion.

    The first of `samples` is observed, and any others are simulated from the model.
    """
    counts, means, trials, leverages, frequencies = samples[0]
    if family.theta is None:
        deviate = _compute_deviate(map(count_tests.compute_dispersion_moments, samples))
        pearson = frequencies @ ((counts - means) ** 2 / (means * (1 - means / trials)))
        df = frequencies @ (1 - leverages)
        advice = (
            f"The counts vary more than the {family.name} family allows, so the standard errors "
            f"are too small and the criteria select too many terms; {remedy}."
            if deviate > 0
            else f"The counts vary less than the {family.name} family assumes, so the intervals "
            f"are too wide and the criteria select too few terms; use family='quasi{family.name}'"
            f"{', with cluster= for the groups' * bool(model.design.random)}."
        )
        yield build_normal_test(
            "dispersion", deviate, advice, float(pearson / df) if df > 1e-6 else np.nan, 2
        )
    if family.distribution != "binomial":
        theta, is_estimated = family.theta, model.likelihood.family.estimates_theta
        deviate = _compute_deviate(
            count_tests.compute_zero_moments(s, theta, is_estimated) for s in samples
        )
        observed = frequencies @ (counts == 0)
        expected = frequencies @ count_tests.compute_zero_probabilities(means, family.theta)
        advice = f"There are {observed:,.0f} zeros, where the model expects {expected:,.1f}; "
        advice += f"{remedy}, since overdispersion adds zeros, or " * (family.theta is None)
        advice += "model whether the count is 0 separately, with family='binomial'."
        ratio = observed / max(expected, 1e-300)
        yield build_normal_test("excess zeros", deviate, advice, ratio, 1)
