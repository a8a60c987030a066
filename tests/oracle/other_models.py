"""Seeded Cox, conditional logistic, ordinal and multinomial problems, checked by brute force.

Only `find_differences` calls the package.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cmcformula import CmcWarning, cmc
from oracle import categories, choices
from oracle.enumeration import list_hierarchical_subsets

CLASSES = ("cox", "clogit", "ordinal", "multinomial")
# Under separation, the brute-force loss exceeds its infimum by about TOLERANCE.
TOLERANCE = 1e-6
_KINDS = {
    "normal": 0.3, "skewed": 0.12, "tied": 0.12, "rare": 0.12, "factor": 0.2, "outliers": 0.07,
    "sum": 0.07,
}  # fmt: skip


@np.errstate(all="ignore")
def minimise_loss(evaluate_loss, coef):
    """Return the minimum -2 loglik, by the Levenberg-Marquardt method."""
    (loss, gradient, hessian), damping, stall_count = evaluate_loss(coef), 1e-6, 0
    for _ in range(2000 * bool(len(coef))):
        scales = np.sqrt(np.abs(hessian.diagonal())) + 1e-12
        scaled = hessian / scales / scales[:, None] + damping * np.eye(len(coef))
        step = -np.linalg.solve(scaled, gradient / scales) / scales
        if -gradient @ step < 1e-13 and damping < 1e-9:
            break
        trial = evaluate_loss(coef + step)
        if trial[0] <= loss + 1e-13 and np.isfinite(trial[2]).all():
            stall_count = stall_count + 1 if loss - trial[0] < 1e-12 else 0
            coef, (loss, gradient, hessian) = coef + step, trial
            damping = max(damping / 100, 1e-14)
        else:
            damping, stall_count = damping * 30, stall_count + 0.1
        if stall_count > 5 or damping > 1e12:
            break
    return 2 * loss


@dataclass
class Problem:
    family: str
    options: dict
    data: pd.DataFrame
    columns: dict  # maps each term to its model matrix columns

    @property
    def formula(self):
        extra_terms = ["offset(o)"] * self.data["o"].any().item() + ["strata(s)"] * (
            "s" in self.data
        )
        response = "y"
        if self.family == "cox":
            response = "Surv(t0, t1, y)" if self.data["t0"].any() else "Surv(t1, y)"
        return f"{response} ~ {' + '.join([*self.columns, *extra_terms])}"

    def _compute_contrasts(self, rows, x):
        """Return the differences between the rows that the likelihood compares."""
        iter_sets = {"cox": choices.iter_risk_sets, "clogit": choices.iter_matched_sets}.get(
            self.family
        )
        if iter_sets is None:
            return x - x[0]
        return np.vstack([x[members] - x[chosen.argmax()] for members, chosen in iter_sets(rows)])

    def fit_model(self, terms):
        used = (self.data["w"] > 0).to_numpy()
        rows, x = self.data[used], np.ones((used.sum(), 0))
        for column in (c for term in terms for c in self.columns[term][used].T):
            contrasts = self._compute_contrasts(
                rows, extended := np.c_[x, column - np.median(column)]
            )
            if (
                np.linalg.matrix_rank(contrasts / (np.abs(contrasts).max(axis=0) + 1e-30), 1e-9)
                > x.shape[1]
            ):
                x = extended
        y, weights = np.unique(rows["y"], return_inverse=True)[1], rows["w"].to_numpy()
        match self.family:
            case "cox":
                loss = choices.build_cox_loss(x, rows, **self.options)
            case "clogit":
                loss = choices.build_clogit_loss(x, rows)
            case "ordinal":
                loss = categories.build_ordinal_loss(
                    x, y, weights, rows["o"].to_numpy(), **self.options
                )
            case _:
                loss = categories.build_multinomial_loss(np.c_[np.ones(len(x)), x], y, weights)
        return x.shape[1], minimise_loss(*loss)

    def fit_admissible(self):
        """Return the size and loss of each model that satisfies the hierarchy."""
        subsets = list_hierarchical_subsets(self.columns)
        return {terms: self.fit_model(terms) for terms in subsets}


def _draw_predictors(rng, n, terms):
    shared, data, columns = rng.normal(size=n), {}, {}
    for j in range(terms):
        kind = rng.choice(list(_KINDS), p=list(_KINDS.values()))
        values = rng.normal(size=n) + rng.choice([0, 0.5, 3]) * shared
        if kind == "skewed":
            values = np.exp(values.clip(max=5))
        elif kind == "tied":
            values = values.round().clip(-1, 1)
        elif kind == "rare":
            values = 1.0 * (rng.permutation(n) < rng.integers(1, 5))
        elif kind == "outliers":
            values[rng.integers(n, size=rng.integers(1, 3))] = rng.choice([-99, 9999, 999_999])
        elif kind == "sum" and (numbers := [v for v in data.values() if v.dtype == float]):
            values = numbers[0] + numbers[-1]
        data[f"x{j}"], columns[f"x{j}"] = values, values[:, None]
        if kind == "factor":
            codes = rng.choice(3, n, p=rng.permutation([0.65, 0.3, 0.05]))
            codes[:3] = range(3)
            data[f"x{j}"], columns[f"x{j}"] = np.array(list("abc"))[codes], np.eye(3)[codes, 1:]
    if rng.random() < 0.3 and max(np.abs(columns[name]).max() for name in ("x0", "x1")) < 99:
        columns["x0:x1"] = (columns["x0"][:, :, None] * columns["x1"][:, None]).reshape(n, -1)
    return data, columns


def draw_problem(family, seed, terms=None):
    """Return a problem with random rare levels, ties, outliers, aliasing, weights or separation."""
    rng = np.random.default_rng([seed, CLASSES.index(family)])
    n = rng.choice([15, 30, 60, 120] + [250] * (family != "cox"))
    data, columns = _draw_predictors(rng, n, terms or rng.integers(3, 6))
    x = np.hstack(list(columns.values())).clip(-4, 4)
    weights = [np.ones(n), 1.0 * rng.integers(4, size=n), rng.lognormal(size=n)][rng.integers(3)]
    weights[:3] += weights[:3] == 0
    if family in ("cox", "clogit"):
        data |= choices.draw_response(rng, family, x - x.mean(axis=0))
        weights = weights[data["s"]] if family == "clogit" else weights
    else:
        data["y"] = categories.draw_response(rng, family, x - x.mean(axis=0))
        data["y"][0] += len(set(data["y"][weights > 0])) < 2
    offset = rng.normal(size=n) * (family != "multinomial" and rng.random() < 0.2)
    options = {
        "cox": {"ties": str(rng.choice(["efron", "breslow"]))},
        "ordinal": {"link": str(rng.choice(list(categories.DISTRIBUTIONS)))},
    }.get(family, {})
    return Problem(family, options, pd.DataFrame(data | {"w": weights, "o": offset}), columns)


def find_differences(case):
    """Return the differences of `cmc`'s ML set, top models and full fit from the brute force."""
    with warnings.catch_warnings(action="ignore", category=CmcWarning):
        selection = cmc(case.formula, case.data, case.family, freq_weights="w", **case.options)
        top, full = selection.top(3, "aic"), selection.full
    losses, ml_set, differences = case.fit_admissible(), selection.ml_set, []
    sizes = sorted({size for size, _ in losses.values()})
    # If the full model has no residual degrees of freedom, cmc caps the size.
    if list(ml_set.index) != sizes[: len(ml_set) if sizes[-1] + 5 > len(case.data) / 2 else None]:
        return [f"sizes {list(ml_set.index)}, not {sizes}"]
    for size, row in ml_set.iterrows():
        best = min(loss for k, loss in losses.values() if k == size)
        reported_loss = losses[row["terms"]][1]
        if not (
            row["proven"] and max(abs(row["deviance"] - best), reported_loss - best) < TOLERANCE
        ):
            differences.append(
                f"size {size}: {row['terms']} {row['deviance']}, {best=}, oracle {reported_loss}"
            )
    levels = case.data["y"][case.data["w"] > 0].nunique()
    penalty = 2 * (levels - 1 if case.family == "multinomial" else 1)
    aics = {t: loss + penalty * k for t, (k, loss) in losses.items() if k in ml_set.index}
    actual, expected = [aics[terms] for terms in top["terms"]], sorted(aics.values())[:3]
    if not np.allclose(actual, expected, rtol=0, atol=TOLERANCE):
        differences.append(f"top {actual}, best {expected}")
    if not (full.converged and abs(full.deviance - losses[full.terms][1]) < TOLERANCE):
        differences.append(f"full {full.deviance}, {full.converged}, not {losses[full.terms][1]}")
    return differences
