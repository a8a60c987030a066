"""Problems with unconstrained numeric terms, large enough to exercise every bound."""

import itertools

import numpy as np
import pandas as pd
from scipy import special

from oracle.subsets import Problem

_FAMILIES = {
    "gaussian": "gaussian(link='identity')",
    "binomial": "binomial(link='logit')",
    "poisson": "poisson(link='log')",
}


def build_free_problem(seed, family, p, rho, n=120):
    """Return a problem with AR(1) predictors of correlation `rho` and a high-leverage first row."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, p))
    for j in range(1, p):
        x[:, j] = rho * x[:, j - 1] + np.sqrt(1 - rho**2) * x[:, j]
    x[0] *= 4
    eta = x @ rng.standard_normal(p)
    eta = np.clip(0.5 * eta / eta.std(), -2, 2)
    responses = {
        "gaussian": eta + rng.standard_normal(n),
        "binomial": rng.random(n) < special.expit(1.5 * eta - 0.5),
        "poisson": rng.poisson(np.exp(eta + 1)),
    }
    frame = pd.DataFrame(x).add_prefix("x")
    return Problem(frame.assign(y=1.0 * responses[family]), list(frame), _FAMILIES[family])


def find_best_subsets(problem, max_size=None):
    """Return each size's minimum deviance and its terms. No model may be aliased or separated."""
    terms, y = np.array(["1", *problem.terms]), problem.frame.y.to_numpy()
    x = np.vstack([np.ones(len(y)), problem.frame[problem.terms].to_numpy().T])
    min_deviances, best_terms = [], []
    for size in range(len(x) if max_size is None else max_size + 1):
        subsets = np.array([(0, *c) for c in itertools.combinations(range(1, len(x)), size)])
        if problem.family == _FAMILIES["gaussian"]:
            gram, cross = (x @ x.T)[subsets[:, :, None], subsets[:, None]], (x @ y)[subsets]
            deviance = y @ y - np.vecdot(np.linalg.solve(gram, cross[..., None])[..., 0], cross)
        else:
            deviance = _compute_glm_deviances(
                x[subsets], y, problem.family == _FAMILIES["binomial"]
            )
        min_deviances.append(deviance.min())
        best_terms.append(tuple(terms[subsets[deviance.argmin(), 1:]].tolist()))
    return np.array(min_deviances), best_terms


def _compute_glm_deviances(x, y, binomial):
    mean, link = (special.expit, special.logit) if binomial else (np.exp, np.log)
    eta = np.full((len(x), len(y)), link(y.mean()))
    for _ in range(9):
        mu = mean(eta)
        hessian = (x * (mu * (1 - binomial * mu))[:, None]) @ x.mT
        eta += (np.linalg.solve(hessian, x @ (y - mu)[..., None]).mT @ x)[:, 0]
    mu = mean(eta)
    remainder = special.rel_entr(1 - y, 1 - mu) if binomial else mu - y
    return 2 * (special.rel_entr(y, mu) + remainder).sum(axis=1)
