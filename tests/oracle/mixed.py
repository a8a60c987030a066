"""Seeded mixed-model problems, and a dense fit of each of their admissible models.

Only `find_differences` calls the package. Matrices are dense, derivatives are finite differences,
and the variance parameters are lme4's.
"""

import itertools
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from cmcformula import CmcWarning, cmc
from oracle.enumeration import list_hierarchical_subsets

# The brute force's derivatives are finite differences, and it stops at a gradient of 1e-4.
TOLERANCE = 1e-5

# Each random part, with its terms as (grouping column, columns).
RANDOM_PARTS = {
    "(1 | g)": [("g", ["one"])],
    "(0 + t | g)": [("g", ["t"])],
    "(t | g)": [("g", ["one", "t"])],
    "(t || g)": [("g", ["one"]), ("g", ["t"])],
    "(1 | g/s)": [("g", ["one"]), ("gs", ["one"])],
    "(1 | g) + (1 | h)": [("g", ["one"]), ("h", ["one"])],
}


@dataclass
class Problem:
    data: pd.DataFrame
    family: str
    link: str
    random_part: str
    columns: dict  # maps each fixed term to its model matrix columns

    @property
    def formula(self):
        return f"y ~ {' + '.join(self.columns)} + offset(o) + {self.random_part}"

    def build_basis(self, terms):
        """Return an orthogonal basis of the model's columns."""
        x = np.column_stack([self.data["one"], *(self.columns[term] for term in terms)])
        basis, singular_values, _ = np.linalg.svd(
            x / np.linalg.norm(x, axis=0), full_matrices=False
        )
        return basis[:, singular_values > 1e-9] * np.sqrt(len(x))

    def fit_admissible(self):
        """Return the size and the minimum -2 loglik of each admissible model."""
        matrices = {
            terms: self.build_basis(terms) for terms in list_hierarchical_subsets(self.columns)
        }
        return {terms: (x.shape[1] - 1, self.compute_min_loss(x)) for terms, x in matrices.items()}

    def compute_min_loss(self, x):
        return (_fit_linear if self.family == "gaussian" else _fit_laplace)(
            self, x, _RandomEffects(self)
        )


def draw_problem(seed):
    """Return a problem with few unequal groups, possibly zero variances and group-level columns."""
    rng = np.random.default_rng(seed)
    family = ("gaussian", "gaussian", "gaussian", "binomial", "poisson")[seed % 5]
    part = rng.choice(list(RANDOM_PARTS), p=[0.45, 0.07, 0.12, 0.12, 0.12, 0.12]).item()
    groups = rng.integers(4, 11)
    g = np.repeat(np.arange(groups), rng.choice([1, 2, 4, 8, 16], groups) + 3 * (seed % 5 > 2))
    g = np.concatenate([g, np.zeros(12, int), np.ones(12, int)])
    n = len(g)
    data = pd.DataFrame({"g": g, "h": rng.permutation(n) % 4, "s": rng.integers(2, size=n)})
    data = data.assign(gs=2 * g + data["s"], one=1.0, t=rng.normal(0.5, 1, n))
    data["a"] = rng.normal(size=n) + rng.choice([0, 2]) * rng.normal(size=groups)[g]
    data["b"] = rng.normal(size=groups)[g] + rng.choice([0, 0.3, 1]) * rng.normal(size=n)
    data["c"] = 100 + 10 * (data["a"] - data["b"] + rng.choice([0, 0.2, 2]) * rng.normal(size=n))
    data["f"] = np.array(["u", "v", "w"])[rng.permutation(n) % 3]
    columns = {name: data[name].to_numpy() for name in "abc"}
    columns |= {"f": pd.get_dummies(data["f"]).to_numpy(float), "a:b": data["a"] * data["b"]}
    shapes = [("a", "b", "c"), ("a", "b", "f"), ("a", "b", "a:b"), ("a", "b", "c", "f")]
    columns = {term: columns[term] for term in shapes[rng.integers(3 + (part == "(1 | g)"))]}

    eta = data[["a", "b"]].to_numpy() @ rng.choice([0, 0.15, 0.4], 2) + 0.3 * (data["f"] == "v")
    for name, slopes in RANDOM_PARTS[part]:
        for slope in slopes:
            effects = rng.normal(0, rng.choice([0, 0.3, 1]), data[name].max() + 1)
            eta += effects[data[name]] * data[slope]
    data["o"] = rng.choice([0, 0.3]) * rng.normal(size=n)
    data["w"] = rng.integers(1, rng.choice([2, 5]), n) + 2 * (family == "binomial")
    eta, link = (eta + data["o"]).to_numpy(), "identity"
    if family == "gaussian":
        data["y"] = eta + rng.choice([0.1, 1]) * rng.standard_t(5, n) / np.sqrt(data["w"])
    elif family == "poisson":
        data["y"], link = rng.poisson(np.exp(np.minimum(eta, 5))), "log"
    else:
        link = rng.choice(["logit", "logit", "probit", "cloglog"]).item()
        data["y"] = rng.binomial(data["w"], special.expit(eta)) / data["w"]
    return Problem(data, family, link, part, columns)


class _RandomEffects:
    """Z times Lambda, for many values of theta at once."""

    def __init__(self, problem):
        self.entries, width, data = [], 0, problem.data
        for name, slopes in RANDOM_PARTS[problem.random_part]:
            levels = pd.get_dummies(data[name]).to_numpy(float)
            for j in range(len(slopes)):
                span = slice(width, width + levels.shape[1])
                self.entries += [(span, levels * data[[slope]].to_numpy()) for slope in slopes[j:]]
                width = span.stop
        self.count, self.shape = len(self.entries), (len(data), width)

    def __call__(self, thetas):
        z = np.zeros((len(thetas), *self.shape))
        for theta, (span, columns) in zip(thetas.T, self.entries, strict=True):
            z[:, :, span] += theta[:, None, None] * columns
        return z


def _minimise_loss(compute_losses, start):
    def evaluate_with_gradient(point):
        shifts = 1e-5 * np.eye(len(point))
        values = compute_losses(np.vstack([point, point + shifts, point - shifts]))
        return values[0], np.subtract(*values[1:].reshape(2, -1)) / 2e-5

    with np.errstate(all="ignore"):
        result = optimize.minimize(evaluate_with_gradient, start, jac=True, options={"gtol": 1e-4})
    return result.fun if np.isfinite(result.fun) else np.inf


def _fit_linear(problem, x, effects):
    data, n = problem.data, len(x)
    root = np.sqrt(data[["w"]].to_numpy())
    columns = root * np.column_stack([x, data["y"] - data["o"]])

    def compute_losses(thetas):
        z = root * effects(thetas)
        augmented = np.concatenate([z, np.broadcast_to(columns, (len(z), *columns.shape))], axis=2)
        q = z.shape[2]
        gram = augmented.mT @ augmented + np.diag(np.arange(augmented.shape[2]) < q)
        logs = 2 * np.log(np.linalg.cholesky(gram).diagonal(axis1=1, axis2=2))
        residual_term = n * (logs[:, -1] + 1 + np.log(2 * np.pi / n))
        return residual_term + logs[:, :q].sum(axis=1) - 2 * np.log(root).sum()

    # Start from the best local minima on a grid.
    axis = np.geomspace(0.02, 50, (0, 60, 11, 5)[effects.count])
    axes = [axis, np.concatenate([-axis[::-1], axis]), axis] if effects.count == 3 else [axis] * 2
    grid = np.stack(np.meshgrid(*axes[: effects.count], indexing="ij"), axis=-1)
    values = compute_losses(grid.reshape(-1, effects.count)).reshape(grid.shape[:-1])
    padded, is_local_min = np.pad(values, 1, constant_values=np.inf), np.ones(values.shape, bool)
    for j, shift in itertools.product(range(values.ndim), (1, -1)):
        is_local_min &= values <= np.roll(padded, shift, j)[(slice(1, -1),) * values.ndim]
    starts = list(grid[is_local_min][np.argsort(values[is_local_min])[:4]])
    if effects.count == 3:  # an optimum at a correlation of 1 or -1 can be too narrow for the grid
        angles = np.linspace(0, np.pi, 40, endpoint=False)
        boundary = np.array(
            [[r * np.cos(a), r * np.sin(a), 0.01] for r in 3.0 ** np.arange(-1, 4) for a in angles]
        )
        starts.append(boundary[compute_losses(boundary).argmin()])
    return min(_minimise_loss(compute_losses, start) for start in starts)


def _fit_laplace(problem, x, effects):
    y, w, offset = (problem.data[name].to_numpy(float) for name in "ywo")
    identity = np.eye(effects.shape[1])

    def compute_moments(eta):
        """Return the mean, its derivative and the variance."""
        if problem.link == "log":
            return (np.exp(eta),) * 3
        if problem.link == "logit":
            mean, complement = special.expit(eta), special.expit(-eta)
            return mean, mean * complement, mean * complement
        if problem.link == "probit":
            eta = np.clip(eta, -8, 8)
            mean = special.ndtr(eta)
            return mean, np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi), mean * special.ndtr(-eta)
        hazard = np.exp(np.clip(eta, -30, 3.5))
        complement = np.exp(-hazard)
        return -np.expm1(-hazard), hazard * complement, -np.expm1(-hazard) * complement

    warm_start = [np.zeros(len(identity))]

    def compute_losses(points):
        z, fixed = effects(points[:, : effects.count]), points[:, effects.count :] @ x.T + offset
        u = np.tile(warm_start[0], (len(z), 1))
        for _ in range(200):
            mean, slope, variance = compute_moments(fixed + np.matvec(z, u))
            system = identity + z.mT @ ((w * slope**2 / variance)[:, :, None] * z)
            score = np.vecmat(w * (y - mean) * slope / variance, z) - u
            if not np.abs(system).max() < 1e12:
                break
            step = np.linalg.solve(system, score[:, :, None])[:, :, 0]
            size = np.abs(np.matvec(z, step)).max()
            if size < 1e-11:
                warm_start[0] = u[0]
                if problem.family == "poisson":
                    loglik = stats.poisson.logpmf(y, mean) @ w
                else:
                    loglik = stats.binom.logpmf(np.round(w * y), w, mean).sum(axis=1)
                return -2 * loglik + (u**2).sum(axis=1) + np.linalg.slogdet(system)[1]
            u += step / max(size, 1)
        return np.full(len(z), np.inf)

    initial_eta = np.log(y + 0.5) - offset if problem.family == "poisson" else 2 * y - 1
    starts = [
        np.append(np.full(effects.count, theta), initial_eta @ x / len(x)) for theta in (0.1, 1)
    ]
    return min(_minimise_loss(compute_losses, start) for start in starts)


def compute_two_variance_loss(data, terms, effects):
    """Return the minimum -2 loglik of a normal model with two variances, from a grid of starts."""
    x, y, n = data[["one", *terms]].to_numpy(), data["y"].to_numpy(), len(data)
    zs = [pd.get_dummies(data[g]).to_numpy() * data[[v]].to_numpy() for g, v in effects]

    def compute_loss(logs):
        z = np.hstack([np.exp(log) * z / np.abs(z).max() for log, z in zip(logs, zs, strict=True)])
        q = z.shape[1]
        augmented = np.vstack([np.column_stack([z, x, y]), np.eye(q, q + x.shape[1] + 1)])
        pivots = 2 * np.log(np.abs(np.linalg.qr(augmented, mode="r").diagonal()))
        return n * (pivots[-1] + 1 + np.log(2 * np.pi / n)) + pivots[:q].sum()

    start = min(itertools.product(np.arange(-3.0, 14), repeat=2), key=compute_loss)
    return optimize.minimize(compute_loss, start, method="Nelder-Mead", tol=1e-7).fun


def find_differences(case):
    """Return the differences of `cmc`'s ML set and top models from the brute force."""
    with warnings.catch_warnings(action="ignore", category=CmcWarning):
        selection = cmc(case.formula, case.data, case.family, link=case.link, var_weights="w")
    losses, ml_set, differences = case.fit_admissible(), selection.ml_set, []
    if list(ml_set.index) != sorted({size for size, _ in losses.values()}):
        return [f"sizes {list(ml_set.index)}"]
    for size, row in ml_set.iterrows():
        best = min(loss for k, loss in losses.values() if k == size)
        reported_loss = losses[row["terms"]][1]
        if not row["proven"] or max(abs(row["deviance"] - best), reported_loss - best) > TOLERANCE:
            differences.append(
                f"size {size}: {row['terms']} {row['deviance']}, {best=}, oracle {reported_loss}"
            )
    aics = sorted(loss + 2 * size for size, loss in losses.values())[:3]
    top = [losses[terms] for terms in selection.top(3, "aic")["terms"]]
    if not np.allclose([loss + 2 * size for size, loss in top], aics, rtol=0, atol=TOLERANCE):
        differences.append(f"top {top}, best {aics}")
    return differences
