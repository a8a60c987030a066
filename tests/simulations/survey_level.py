"""The level of CMC in a stratified survey: ``python tests/simulations/survey_level.py REPLICATES``.

There are 30 strata of 2 units of 15 rows, with unequal weights. The 5 candidates and the response
all vary between strata and between units. In the population, no candidate has an effect.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import stats

from cmcformula import cmc

STRATUM_COUNT, UNIT_SIZE, CANDIDATE_COUNT = 30, 15, 5
NAMES = [f"x{j}" for j in range(CANDIDATE_COUNT)]


def draw_sample(rng, family):
    unit = np.repeat(np.arange(2 * STRATUM_COUNT), UNIT_SIZE)
    # Orthogonal stratum effects, so that the population's coefficients are 0 for any link.
    stratum, width = unit // 2, CANDIDATE_COUNT + 1
    effects = np.zeros((STRATUM_COUNT, width))
    effects[:, 0] = np.repeat([-1, 0, 1], 10)
    effects[:, 1:] = np.tile(np.vstack([np.eye(width - 1), -np.eye(width - 1)]), (3, 1)) * 3
    values = effects[stratum] + 0.5 * rng.normal(size=(2 * STRATUM_COUNT, width))[unit]
    values += rng.normal(size=values.shape)
    y = values[:, 0]
    y = {"gaussian": y, "binomial": y > 0}.get(family, np.digitize(y, [-0.7, 0.7]))
    weight = rng.uniform(1, 3, len(unit))
    return pd.DataFrame(values[:, 1:], columns=NAMES).assign(y=y, w=weight, s=stratum, u=unit % 2)


def simulate_rejection_rates(replicate_count, families, stratified=True):
    """Return how often the Wald statistic of the true model has a p-value below each alpha, and
    how often CMC keeps a noise term."""
    rng, rows = np.random.default_rng(19), {}
    design = {"survey_strata": "s", "cluster": "u"} if stratified else {"cluster": "s:u"}
    count = STRATUM_COUNT + 1 if stratified else 2 * STRATUM_COUNT
    for family in families:
        results = []
        for _ in range(replicate_count):
            with warnings.catch_warnings(action="ignore"):
                data, formula = draw_sample(rng, family), f"y ~ {' + '.join(NAMES)}"
                selection = cmc(formula, data, family, survey_weights="w", criteria="cmc", **design)
            lr, max_alpha = selection.ml_set.loc[0, ["lr", "max_alpha"]]
            # CMC's df also counts the intercept, which no model drops.
            df = selection.df - 1
            wald = lr * (count - 1) / (count - selection.df)
            p_value = stats.f.sf(wald * (count - df) / (count - 1) / df, df, count - df)
            results.append([p_value < 0.5, p_value < 0.1, max_alpha < 0.5, max_alpha < 0.1])
        rows[family] = np.mean(results, axis=0)
    return pd.DataFrame.from_dict(rows, "index", columns=[0.5, 0.1, "CMC(0.5)", "CMC(0.1)"])


if __name__ == "__main__":
    families = ["gaussian", "binomial", "ordinal", "multinomial"]
    print(simulate_rejection_rates(int(sys.argv[1]), families))
    print(
        "Ignoring the strata:",
        simulate_rejection_rates(int(sys.argv[1]), families[:1], False),
        sep="\n",
    )
