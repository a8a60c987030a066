"""The coverage of a treatment's 95% interval, with ten weak confounders.

python tests/simulations/treatment_coverage.py [REPLICATES]

Each confounder's coefficient is about 1.5 standard errors in the response's model. In the
treatment's model it is about 2 ("weak"), where both selections can miss it, or 4 ("strong").
"""

import sys
from itertools import product

import numpy as np
import pandas as pd

from cmcformula import cmc

ROW_COUNT, CONFOUNDER_COUNT, EFFECT = 300, 10, 0.5
STRENGTHS = {"weak": 2, "strong": 4}


def draw_data(rng, is_binary, strength):
    z = rng.normal(size=(ROW_COUNT, CONFOUNDER_COUNT))
    signal = z.sum(axis=1) / np.sqrt(ROW_COUNT)
    x = strength * signal + rng.normal(size=ROW_COUNT)
    if is_binary:
        x = (2 * strength * signal + rng.logistic(size=ROW_COUNT) > 0).astype(int)
    y = EFFECT * x + 1.5 * signal + rng.normal(size=ROW_COUNT)
    return pd.DataFrame(z).add_prefix("z").assign(x=x, y=y)


def estimate_coverage(replicate_count, is_binary, strength, criterion, **options):
    """Return the fraction of ordinary intervals for x that contain EFFECT."""
    rng, covered_count = np.random.default_rng(1), 0
    for _ in range(replicate_count):
        data = draw_data(rng, is_binary, strength)
        fit = cmc("y ~ .", data, criteria=criterion, n_jobs=1, **options).model
        low, high = fit.confint(method="wald").loc["x"]
        covered_count += low <= EFFECT <= high
    return covered_count / replicate_count


def main(replicate_count):
    print("treatment   prediction  criterion  treatment=  keep=")
    for is_binary, name, criterion in product((False, True), STRENGTHS, ("cmc", "aic", "bic")):
        arguments = is_binary, STRENGTHS[name], criterion
        double = estimate_coverage(replicate_count, *arguments, treatment="x")
        single = estimate_coverage(replicate_count // 4, *arguments, keep=["x"])
        kind = "binary" if is_binary else "continuous"
        print(f"{kind:12}{name:12}{criterion:11}{double:<12.1%}{single:.1%}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
