"""Random constrained problems, solved by filtering all subsets. No package code runs."""

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations, pairwise, product

import numpy as np
import pandas as pd
from scipy import stats

FACTORS = ("a", "b", "c")
POLY = "poly(w, 3)"
POWERS = ["x", "I(x^2)", "I(x^3)"]
MAIN_EFFECTS = [*POWERS, "z", "u", "twin", "total", POLY, *FACTORS]
INTERACTIONS = ["x:z", "x:u", "z:u", "x:a", "x:b", "z:a", "a:b", "b:c", "x:z:u", "x:a:b"]


@dataclass
class Model:
    terms: tuple
    size: int
    deviance: float
    loglik: float
    parameter_count: int
    eta: np.ndarray


@dataclass
class Case:
    data: pd.DataFrame
    terms: list
    intercept: bool
    family: str
    options: dict

    @property
    def formula(self):
        return self.build_formula(self.terms)

    def build_formula(self, terms):
        return "y ~ " + " + ".join([str(int(self.intercept)), *terms, "offset(o)"])

    @property
    def arguments(self):
        return {"family": self.family, "weights": "wt", **self.options}

    def fit(self, terms):
        """Fit `terms` with an indicator for every cell, so that no contrast coding is involved."""
        blocks = [np.ones((len(self.data), int(self.intercept))), *map(self._build_columns, terms)]
        left, values, _ = np.linalg.svd(np.hstack(blocks), full_matrices=False)
        basis = left[:, values > 1e-9 * values.max(initial=0)]
        y, weights, offset = (self.data[name].to_numpy(float) for name in ("y", "wt", "o"))
        deviance, loglik, eta = _maximise_loglik(self.family, basis, y, weights, offset)
        rank = basis.shape[1]
        parameters = rank + (self.family == "gaussian")
        return Model(tuple(terms), rank - self.intercept, deviance, loglik, parameters, eta)

    def _build_columns(self, term):
        def multiply_columns(one, other):
            return (one[:, :, None] * other[:, None, :]).reshape(len(one), -1)

        return reduce(multiply_columns, map(self._encode_variable, term.split(":")))

    def _encode_variable(self, name):
        if name in FACTORS:
            return pd.get_dummies(self.data[name]).to_numpy(float)
        if name.startswith("poly"):
            powers = self.data.w.to_numpy()[:, None] ** np.arange(1, int(name[-2]) + 1)
            return powers - powers.mean(axis=0)
        if name in POWERS:
            return self.data[["x"]].to_numpy() ** (POWERS.index(name) + 1)
        return self.data[[name]].to_numpy()

    def _list_subsets(self):
        is_poly_grouped = any(POLY in group for group in self.options.get("groups", []))
        lower = [] if is_poly_grouped else ["poly(w, 1)", "poly(w, 2)"]
        choices = [[None, term, *(lower if term == POLY else [])] for term in self.terms]
        return [[term for term in choice if term] for choice in product(*choices)]

    def fit_admissible(self):
        subsets = [
            s
            for s in self._list_subsets()
            if self._satisfies_implications(s) and self._is_allowed(s)
        ]
        models = map(self.fit, subsets)
        return [model for model in models if model.size <= self.options.get("max_size", np.inf)]

    @cached_property
    def _closed_subsets(self):
        return [subset for subset in self._list_subsets() if self._satisfies_implications(subset)]

    @cached_property
    def _forced_terms(self):
        keep = set(self.options.get("keep", []))
        return set.intersection(
            *(_normalize_poly_terms(s) for s in self._closed_subsets if keep <= set(s))
        )

    def _implies(self, one, other):
        return all(
            other in _normalize_poly_terms(s)
            for s in self._closed_subsets
            if one in _normalize_poly_terms(s)
        )

    def _is_allowed(self, subset):
        options, present = self.options, _normalize_poly_terms(subset)
        limits = [(1, names) for names in options.get("exclusive", [])] + options.get("at_most", [])
        return (
            set(options.get("keep", [])) <= set(subset)
            and all(len(present.intersection(names)) <= max_count for max_count, names in limits)
            and len(present - self._forced_terms) <= options.get("max_terms", np.inf)
            and not any(map(self._exceeds_correlation, combinations(subset, 2)))
        )

    def _exceeds_correlation(self, pair):
        if "max_correlation" not in self.options:
            return False
        one, other = _normalize_poly_terms(pair)
        if (
            {one, other} <= self._forced_terms
            or self._implies(one, other)
            or self._implies(other, one)
        ):
            return False
        cosines = np.linalg.svdvals(
            self._compute_residual_basis(pair[0]).T @ self._compute_residual_basis(pair[1])
        )
        return cosines.max(initial=0) > self.options["max_correlation"]

    def _compute_residual_basis(self, term):
        """Return an orthonormal basis of `term`, orthogonal to the intercept and to the margins
        that it shares structurally with any term that does not contain it."""

        def list_subspaces(term):
            parts = frozenset(term.split(":"))
            factors = parts.intersection(FACTORS)
            subsets = (f for k in range(4) for f in combinations(factors, k))
            return {parts - set(f) for f in subsets} - {frozenset()}

        others = [t for t in self.terms if not set(term.split(":")) <= set(t.split(":"))]
        shared = list_subspaces(term).intersection(set().union(*map(list_subspaces, others)))
        root = np.sqrt(self.data[["wt"]].to_numpy())
        nuisance = np.hstack(
            [root, *(root * self._build_columns(":".join(part)) for part in shared)]
        )
        columns = root * self._build_columns(term)
        left, values, _ = np.linalg.svd(
            columns - nuisance @ np.linalg.lstsq(nuisance, columns)[0], False
        )
        return left[:, values > 1e-8]

    def _satisfies_implications(self, subset):
        options, hierarchy = self.options, self.options.get("hierarchy", "strong")
        present = _normalize_poly_terms(subset)
        for term in subset:
            parts = set(term.split(":"))
            margins = [other for other in self.terms if set(other.split(":")) < parts]
            spanned = [m for m in margins if parts - set(m.split(":")) <= set(FACTORS)]
            needed = margins if hierarchy == "strong" else spanned
            if term in POWERS and hierarchy != "none":
                needed = [power for power in POWERS[: POWERS.index(term)] if power in self.terms]
            immediate = [m for m in margins if m.count(":") == term.count(":") - 1]
            if not present.issuperset(needed):
                return False
            if hierarchy == "weak" and immediate and present.isdisjoint(immediate):
                return False
        chains = [self.terms] if options.get("ordered") is True else options.get("ordered", [])
        pairs = [pair for chain in chains for pair in pairwise(chain)]
        pairs += [(a, b) for b, required in options.get("requires", {}).items() for a in required]
        groups = options.get("groups", [])
        has_complete_groups = all(
            present.issuperset(group) or present.isdisjoint(group) for group in groups
        )
        return has_complete_groups and all(a in subset for a, b in pairs if b in present)


def _normalize_poly_terms(terms):
    return {POLY if term.startswith("poly") else term for term in terms}


def _maximise_loglik(family, basis, y, weights, offset):
    def solve_weighted(target, w):
        root = np.sqrt(w)
        return basis @ np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0] + offset

    if family == "gaussian":
        eta = solve_weighted(y - offset, weights)
        deviance = weights @ (y - eta) ** 2
        sd = np.sqrt(max(deviance, 1e-300) / len(y) / weights)
        return deviance, stats.norm.logpdf(y, eta, sd).sum(), eta
    poisson = family == "poisson"
    eta = np.log(y + 0.5) if poisson else np.log((y + 0.1) / (1.1 - y))
    for _ in range(50):
        mu = np.exp(eta) if poisson else 1 / (1 + np.exp(-eta))
        variance = mu if poisson else mu * (1 - mu)
        eta, previous_eta = (
            solve_weighted(eta - offset + (y - mu) / variance, weights * variance),
            eta,
        )
        if np.abs(eta - previous_eta).max() < 1e-9:
            break

    def compute_loglik(mean):
        if poisson:
            return weights @ stats.poisson.logpmf(y, mean)
        return stats.binom.logpmf(np.round(y * weights), weights, mean).sum()

    return 2 * (compute_loglik(y) - compute_loglik(mu)), compute_loglik(mu), eta


def draw_case(seed, max_terms=7, n=60):
    """Return a case with an empty cell, powers, poly(), aliased columns and random constraints."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(-1.5, 1.5, (n, 4)), columns=list("xzuw"))
    data = data.assign(twin=2 * data.z, total=data.x + data.u, o=rng.normal(0, 0.1, n))
    for name, levels in zip(FACTORS, ("pqr", "st", "ghi"), strict=True):
        data[name] = rng.permutation(np.resize(list(levels), n))
    data.loc[data.c == "g", "b"] = "s"
    eta = 0.3 * (data.x - data.z * data.u + (data.a == "p") + data.w**2 / 2) * rng.uniform(0, 1.5)
    family = str(rng.choice(["gaussian", "gaussian", "poisson", "binomial"]))
    data["wt"] = rng.integers(1, 4, n) + 7 * (family == "binomial")
    if family == "gaussian":
        data["y"] = eta + rng.normal(0, 0.5, n)
    elif family == "poisson":
        data["y"] = rng.poisson(5 * np.exp(eta))
    else:
        data["y"] = rng.binomial(data.wt, 1 / (1 + np.exp(-eta))) / data.wt

    count = rng.integers(3, max_terms + 1)
    chosen = set(rng.choice(INTERACTIONS, rng.integers(0, 4), replace=False).tolist())
    margins = {":".join(m) for t in chosen for k in (1, 2) for m in combinations(t.split(":"), k)}
    margin_terms = [
        term for term in MAIN_EFFECTS + INTERACTIONS if term in margins and rng.random() < 0.75
    ]
    for term in margin_terms + rng.permutation(MAIN_EFFECTS).tolist():
        if len(chosen) < count:
            chosen.add(term)
    terms = [term for term in MAIN_EFFECTS + INTERACTIONS if term in chosen]

    def sample_terms(low, high):
        return rng.choice(terms, rng.integers(low, high + 1), replace=False).tolist()

    options = {"hierarchy": str(rng.choice(["strong", "weak", "none"]))}
    candidates = {
        "keep": sample_terms(1, 2),
        "groups": [sample_terms(2, 3)],
        "ordered": True if rng.random() < 0.15 else [sample_terms(2, 3)],
        "requires": {sample_terms(1, 1)[0]: sample_terms(1, 2)},
        "exclusive": [sample_terms(2, 3) for _ in range(rng.integers(1, 3))],
        "max_size": int(rng.integers(1, 8)),
    }
    options |= {name: value for name, value in candidates.items() if rng.random() < 0.25}
    return Case(data, terms, bool(rng.random() < 0.75), family, options)


def draw_limited_case(seed):
    """Return a `draw_case` case with random max_terms, at_most and max_correlation options."""
    case, rng = draw_case(seed, max_terms=8), np.random.default_rng([seed, 1])
    term_lists = [rng.permutation(case.terms)[: rng.integers(2, 7)].tolist() for _ in range(3)]
    candidates = {
        "max_terms": int(rng.integers(0, 6)),
        "at_most": [(int(rng.integers(0, len(s))), s) for s in term_lists[: rng.integers(1, 4)]],
        "max_correlation": float(rng.choice([0.15, 0.3, 0.6, 0.9])),
    }
    case.options |= {name: value for name, value in candidates.items() if rng.random() < 0.6}
    return case


def make_model_key(terms):
    """Return a hashable key that ignores the order of the terms and of their variables."""
    return frozenset(frozenset(term.split(":")) for term in terms)
