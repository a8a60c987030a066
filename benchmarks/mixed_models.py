"""Single-threaded mixed model selection, against exhaustive refitting with lme4."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

from benchmarks.measurement import Table, format_agreement, format_proven_sizes, time_call
from benchmarks.peers import run_in_r
from cmcformula import cmc

# Family, rows, groups, candidates and random part. lme4 runs on those with 10 candidates.
_PROBLEMS = (
    ("gaussian", 10_000, 500, 10, "(1 | g)"),
    ("binomial", 2_000, 100, 10, "(1 | g)"),
    ("gaussian", 10_000, 500, 30, "(1 | g)"),
    ("binomial", 2_000, 100, 15, "(1 | g)"),
    ("gaussian", 100_000, 10_000, 30, "(1 | g)"),
    ("gaussian", 10_000, 500, 30, "(1 | g) + (1 | h)"),
    ("gaussian", 10_000, 500, 15, "(x1 | g)"),
)
_LME4_SAMPLE = 32  # the number of models that peers.R fits


def simulate_clustered(family: str, n: int, groups: int, p: int, seed: int) -> pd.DataFrame:
    """Simulate correlated predictors with group effects; a third are active, with decaying size."""
    rng = np.random.default_rng(seed)
    g, h = rng.integers(groups, size=n), rng.integers(20, size=n)
    correlation = 0.5 ** np.abs(np.subtract.outer(range(p), range(p)))
    x = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(groups, p))[g]
    x = x @ np.linalg.cholesky(correlation).T
    eta = x[:, ::3] @ np.geomspace(0.6, 0.05, len(range(0, p, 3)))
    eta += rng.normal(size=groups)[g] + 0.3 * rng.normal(size=20)[h]
    y = eta + rng.normal(size=n) if family == "gaussian" else rng.random(n) < expit(eta)
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(p)]).assign(h=h, g=g, y=1.0 * y)


@threadpool_limits.wrap(1)
def run_mixed_models(seed: int) -> Table:
    """Time seven mixed models; those with 10 candidates against lme4."""
    rows = []
    for family, n, groups, p, random in _PROBLEMS:
        data = simulate_clustered(family, n, groups, p, seed)
        formula = f"y ~ {' + '.join(data.columns[:p])} + {random}"
        seconds, selection = time_call(partial(cmc, formula, data, family, n_jobs=1))
        row = {"Family": family, "Rows": n, "Groups": groups, "Candidates": p}
        row |= {"Random": random.replace("|", r"\|"), "cmc, s": seconds}
        row["Sizes proven"] = format_proven_sizes(selection)
        if p == 10 and (run := run_in_r("lme4", data.drop(columns="h"), family)):
            lme4_seconds = run.seconds * 2**p / _LME4_SAMPLE
            row |= {"lme4, s": lme4_seconds, "Ratio": lme4_seconds / seconds, "Answers": "stopped"}
            if run.answer is not None:
                # glmer's default tolerance for the conditional modes affects the third decimal.
                error = abs(selection.full.deviance - run.answer[0])
                row["Answers"] = format_agreement(error < 0.02)
        rows.append(row)
    sample = f"lme4's time is scaled from {_LME4_SAMPLE} of the models; the full ones are compared."
    return Table("Mixed models, one thread", rows, [sample])
