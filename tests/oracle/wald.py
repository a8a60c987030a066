"""Sandwich covariances and the Wald statistic of every submodel. No package code runs."""

import numpy as np
import pandas as pd
from scipy import linalg, special

from oracle.enumeration import list_subsets

# The inverse link and the variance function of each family.
GLM_FAMILIES = {
    "gaussian": (lambda eta: eta, np.ones_like),
    "binomial": (special.expit, lambda mu: mu * (1 - mu)),
    "poisson": (np.exp, lambda mu: mu),
}
NEWTON_STEP_COUNT = 22


def build_matrix(data, terms, intercept=True):
    """Code the terms `f` and `factor(g)` as dummies, and take every other term as a column."""

    def encode_term(term):
        if term in ("f", "factor(g)"):
            return pd.get_dummies(data[term.removeprefix("factor(")[0]], drop_first=True)
        return data[term]

    return np.column_stack([np.ones((len(data), int(intercept))), *map(encode_term, terms)])


def fit_glm(x, y, weights, family):
    """Return the coefficients, the inverse information and each row's score."""
    (mean, variance), coef = GLM_FAMILIES[family], np.zeros(x.shape[1])
    for _ in range(NEWTON_STEP_COUNT):
        mu = mean(x @ coef)
        bread = np.linalg.inv(x.T * (weights * variance(mu)) @ x)
        coef += bread @ x.T @ (weights * (y - mu))
    return coef, bread, x * (weights * (y - mu))[:, None]


def fit_cox(x, time, event):
    """Return the same as `fit_glm`, for times without ties."""
    is_at_risk, coef = time >= time[event, None], np.zeros(x.shape[1])
    for _ in range(NEWTON_STEP_COUNT):
        probability = is_at_risk * np.exp(x @ coef)  # shape (events, rows)
        probability /= probability.sum(axis=1, keepdims=True)
        centred = x - (probability @ x)[:, None]
        martingale = np.eye(len(x))[event] - probability
        scores = np.einsum("ei,eij->ij", martingale, centred)
        bread = np.linalg.inv(np.einsum("ei,eij,eik->jk", probability, centred, centred))
        coef += bread @ scores.sum(axis=0)
    return coef, bread, scores


def compute_wald_statistic(coef, cov, restrictions):
    """Return the statistic for the hypothesis that restrictions @ coef == 0."""
    values = restrictions @ coef
    return values @ np.linalg.solve(restrictions @ cov @ restrictions.T, values)


def enumerate_wald_models(data, family, terms, keep=(), cluster="g", survey=False):
    """Return each model's size and scaled Wald statistic, the cluster count, and df.

    The response is `y`, or `time` and `event` if family is "cox". The table is indexed by the
    terms, joined with spaces. A model is a subspace of the full model's column space.
    """
    intercept = family != "cox"
    basis = linalg.orth(build_matrix(data, terms, intercept))
    n, rank = basis.shape
    if family == "cox":
        coef, bread, scores = fit_cox(basis, data["time"].to_numpy(), data["event"].to_numpy(bool))
    else:
        weights = data["w"].to_numpy() if survey else np.ones(n)
        coef, bread, scores = fit_glm(basis, data["y"].to_numpy(), weights, family)
    labels = data[cluster].to_numpy() if cluster else np.arange(n)
    totals = pd.DataFrame(scores).groupby(labels).sum().to_numpy()
    count = len(totals)
    df = rank - np.linalg.matrix_rank(build_matrix(data, keep, intercept)) + intercept
    cov = bread @ totals.T @ totals @ bread * count / (count - 1)
    cov *= (n - 1) / (n - rank) if family == "gaussian" and not survey else 1
    models = {}
    for model in filter(set(keep).issubset, list_subsets(terms)):
        dropped = linalg.null_space(build_matrix(data, model, intercept).T @ basis, 1e-10).T
        statistic = compute_wald_statistic(coef, cov, dropped) * (count - df) / (count - 1)
        models[" ".join(model)] = rank - intercept - len(dropped), statistic
    return pd.DataFrame(models.values(), list(models), ["size", "lr"]), count, df


def compute_min_wald_statistics(coef, cov, names):
    """Return the minimum statistic for each count of `names` retained, from labelled estimates."""
    coef, cov, identity = (
        coef[names].to_numpy(),
        cov.loc[names, names].to_numpy(),
        np.eye(len(names)),
    )
    minima = np.full(len(names) + 1, np.inf)
    for dropped in list_subsets(range(len(names))):
        size = len(names) - len(dropped)
        minima[size] = min(minima[size], compute_wald_statistic(coef, cov, identity[list(dropped)]))
    return minima
