"""How often a selection over imputations keeps a noise term, and finds the true model.

    python tests/simulations/pooled_selection.py REPLICATES

The response is linear in three predictors, one of which is incomplete. 30% of the predictors are
each missing completely at random in half of the rows, and are imputed by Bayesian regression.
"Uncorrected" applies the chi-squared cutoff without the small-sample factor.
"""

import sys

import numpy as np
import pandas as pd
from scipy import special

from cmcformula import CMC, cmc

ALPHA, ITERATION_COUNT, COEFFICIENT = 0.1, 6, 0.5
# The numbers of rows, predictors and imputations.
SCENARIOS = [(300, 10, 20), (300, 10, 5), (300, 10, 2), (600, 30, 20), (600, 30, 5)]


def impute_normal(values, rng):
    """Fill the NaN in `values` by chained Bayesian linear regressions."""
    is_missing = np.isnan(values)
    values = np.c_[
        np.where(is_missing, rng.normal(size=values.shape), values), np.ones(len(values))
    ]
    for column in np.tile(np.flatnonzero(is_missing.any(axis=0)), ITERATION_COUNT):
        x, gaps = np.delete(values, column, axis=1), is_missing[:, column]
        observed, y = x[~gaps], values[~gaps, column]
        inverse = np.linalg.inv(observed.T @ observed)
        coef = inverse @ (observed.T @ y)
        sigma = np.sqrt(np.sum((y - observed @ coef) ** 2) / rng.chisquare(len(y) - len(coef)))
        coef += sigma * np.linalg.cholesky(inverse) @ rng.normal(size=len(coef))
        values[gaps, column] = x[gaps] @ coef + sigma * rng.normal(size=gaps.sum())
    return values[:, :-1]


def simulate_rates(row_count, predictor_count, imputation_count, replicate_count):
    """Return the fractions of runs that keep a noise term and that find the true model."""
    names, results = [f"x{j}" for j in range(predictor_count)], []
    true_terms = {names[0], *names[-2:]}
    for rng in np.random.default_rng(predictor_count).spawn(replicate_count):
        x = rng.normal(size=(row_count, predictor_count)) + 0.5 * rng.normal(size=(row_count, 1))
        y = COEFFICIENT * x[:, [0, -2, -1]].sum(axis=1) + rng.normal(size=row_count)
        incomplete = x[:, : 3 * predictor_count // 10]
        incomplete[rng.random(incomplete.shape) < 0.5] = np.nan
        frames = [
            pd.DataFrame(impute_normal(np.c_[x, y], rng), columns=[*names, "y"])
            for _ in range(imputation_count)
        ]
        selection = cmc("y ~ .", frames, criteria=[CMC(ALPHA), "bic"], max_size=10, n_jobs=1)
        choices = dict(zip(("CMC", "BIC"), selection.selections["terms"], strict=True))
        sizes = selection._overview.sizes  # `ml_set` would refit every size
        cutoff = special.chdtri(selection.df, ALPHA)
        choices["Uncorrected CMC"] = next((row.terms for row in sizes if row.lr <= cutoff), names)
        for criterion, terms in choices.items():
            terms = set(terms if isinstance(terms, tuple | list) else names)
            results.append((criterion, bool(terms - true_terms), terms == true_terms))
    table = pd.DataFrame(results, columns=["criterion", "noise", "true_model"])
    return table.groupby("criterion").mean()


if __name__ == "__main__":
    for scenario in SCENARIOS:
        print("{} rows, {} predictors, {} imputations".format(*scenario))
        print(simulate_rates(*scenario, int(sys.argv[1])).round(3).to_string(), flush=True)
