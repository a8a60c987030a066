"""Compare the apparent and corrected scores of `validate` with those on a large fresh sample.

python tests/simulations/optimism.py [replicate_count]
"""

import sys

import numpy as np
import pandas as pd
from scipy import special

from cmcformula import cmc

RESPONSES = {"gaussian": "y", "binomial": "event", "cox": "Surv(time, status)"}
ROW_COUNTS = {"gaussian": 100, "binomial": 300, "cox": 200}
COEFFICIENTS = np.array([0.6, -0.4, 0.3, 0.2, 0.1, 0, 0, 0, 0, 0])
NAMES = [f"x{index}" for index in range(len(COEFFICIENTS))]


def generate_data(rng, row_count):
    x = rng.normal(size=(row_count, len(NAMES)))
    eta = x @ COEFFICIENTS
    event_time, censoring_time = rng.exponential(np.exp(-eta)), rng.exponential(2, row_count)
    return pd.DataFrame(x, columns=NAMES).assign(
        y=eta + 1.2 * rng.normal(size=row_count),
        event=rng.random(row_count) < special.expit(eta - 0.5),
        time=np.minimum(event_time, censoring_time),
        status=event_time < censoring_time,
    )


def simulate_errors(family, replicate_count, resample_count=30, seed=1):
    """Return each replicate's apparent and corrected scores, minus those on fresh rows."""
    rng, errors = np.random.default_rng(seed), []
    formula, times = f"{RESPONSES[family]} ~ {' + '.join(NAMES)}", 1 if family == "cox" else None
    for _ in range(replicate_count):
        selection = cmc(formula, generate_data(rng, ROW_COUNTS[family]), family, criteria="aic")
        scores = selection.validate(resample_count, seed=rng, times=times, n_jobs=1).scores
        fresh = selection.model.score_data(generate_data(rng, 10_000), times).scores[scores.index]
        errors.append(scores[["apparent", "corrected"]].sub(fresh, axis=0).unstack())
    return pd.DataFrame(errors)


if __name__ == "__main__":
    for name in RESPONSES:
        table = simulate_errors(name, int(sys.argv[1]) if sys.argv[1:] else 100)
        print(name, table.agg(["mean", "sem"]).round(4), sep="\n")
