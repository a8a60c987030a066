"""The optimism bootstrap of a selection among 15 terms."""

import time

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.measurement import Table
from cmcformula import cmc

RESPONSES = {"binomial": "y", "cox": "Surv(time, status)"}


def make_data(seed: int) -> pd.DataFrame:
    """Draw 1,000 rows of 15 predictors with neighbouring correlation 0.4, of which 6 are active."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1000, 15))
    x[:, 1:] = 0.5 * x[:, :-1] + 0.87 * x[:, 1:]
    eta = x[:, :6] @ [0.6, -0.4, 0.3, 0.2, 0.15, 0.1]
    event, censoring = rng.exponential(np.exp(-eta)), rng.exponential(2, 1000)
    responses = {"y": eta + rng.logistic(size=1000) > 0.5, "status": event < censoring}
    return pd.DataFrame(x).add_prefix("x").assign(time=np.minimum(event, censoring), **responses)


@threadpool_limits.wrap(1)
def run_validation(seed: int) -> Table:
    """Time validate(200) on 1,000 rows by 15 terms."""
    data, terms, rows = make_data(seed), " + ".join(f"x{index}" for index in range(15)), []
    for family, response in RESPONSES.items():
        selection = cmc(f"{response} ~ {terms}", data, family, n_jobs=1)
        started = time.process_time()
        selection.validate(200, seed=seed, progress=False)
        rows.append({"Family": family, "Seconds": time.process_time() - started})
    return Table("`validate(200)` on 1,000 rows by 15 terms, CPU time on one thread", rows)
