"""Seeded problems that are hard for the search. The seed determines the kind, family and data."""

import itertools

import numpy as np
import pandas as pd

from oracle.losses import Family
from oracle.subsets import Problem, parse_powers


def _format_families(name, *links):
    prefix = f"{name[:-1]}, " if name.endswith(")") else f"{name}("
    return [f"{prefix}link='{link}')" for link in links]


# Common families are repeated, so that they are drawn more often.
FAMILIES = [
    *_format_families("gaussian", *["identity"] * 5, "log", "inverse"),
    *_format_families(
        "binomial", *["logit"] * 4, "probit", "cloglog", "cloglog", "log", "identity", "cauchit"
    ),
    *_format_families("poisson", *["log"] * 6, "identity", "sqrt"),
    *_format_families("quasipoisson", "log"),
    *_format_families("quasibinomial", "logit"),
    *_format_families("Gamma", "log", "log", "inverse", "identity", "sqrt"),
    *_format_families("inverse.gaussian", "1/mu^2", "inverse", "log", "identity"),
    *_format_families("tweedie(1.5)", "log"),
    *_format_families("tweedie(1.2)", "log"),
    *_format_families("tweedie(1.8)", "log"),
    *_format_families("negative_binomial(2)", "log", "sqrt"),
    *_format_families("negative_binomial(0.5)", "log"),
    *_format_families("negative_binomial", "log"),
]
KINDS = [
    "zeros", "rare_levels", "empty_cells", "separated", "outliers", "collinear", "scales", "wide",
    "totals", "recoded", "nested", "shared_level", "one_hot", "many_levels", "slopes",
    "duplicated", "large",
]  # fmt: skip


def describe_seed(seed):
    """Return the kind and family of `seed`. The list lengths are coprime, so every pair occurs."""
    return KINDS[seed % len(KINDS)], FAMILIES[seed % len(FAMILIES)]


def find_seed(kind, family):
    """Return the first seed with `kind` and `family`. A bare name means the first listed link."""
    start = family if "(" in family else f"{family}(link"
    text = next(text for text in FAMILIES if text.startswith(start))
    return next(seed for seed in itertools.count() if describe_seed(seed) == (kind, text))


def draw_problem(seed):
    kind, text = describe_seed(seed)
    rng, family = np.random.default_rng(seed), Family(text)
    while True:
        builder = _DataBuilder(rng, family)
        getattr(builder, f"build_{kind}_problem")()
        frame = builder.build_frame()
        weighted_rows = frame[frame.w > 0] if "w" in frame else frame
        if (
            len(weighted_rows) > 5
            and weighted_rows.nunique().drop(["w", "o"], errors="ignore").min() > 1
        ):
            break
    terms = sorted(builder.terms, key=lambda label: label.count(":"))
    intercept = not family.unbounded or kind == "scales" or rng.random() < 0.85
    return Problem(frame, terms, text, intercept, _draw_constraints(rng, terms, kind == "wide"))


class _DataBuilder:
    """Builds the predictors and the response, with a `build_<kind>_problem` for each of KINDS."""

    def __init__(self, rng, family):
        self.rng, self.family, self.columns, self.terms = rng, family, {}, []
        self.n = int(rng.choice([15, 20, 30, 50, 100, 200], p=[0.15, 0.2, 0.2, 0.2, 0.2, 0.05]))
        self.n_terms = int(rng.integers(5, 8))
        self.sparse, self.y, self.rows = rng.random() < 0.3, None, slice(None)

    def build_zeros_problem(self):
        self.sparse, self.n = True, int(self.rng.choice([12, 15, 20, 30, 40]))
        self.fill_terms()
        self.sparsify_response()

    def build_rare_levels_problem(self):
        self.sparse, self.n = self.rng.random() < 0.7, max(self.n, 40)
        for _ in range(3):
            self.add_factor(self.rng.integers(2, 6), skew=0.35)
        self.add_numeric()
        self.add_numeric()
        self.add_interactions(self.rng.integers(5))
        self.sparsify_response()

    def build_empty_cells_problem(self):
        self.n = max(self.n, 30)
        a, b = (self.columns[self.add_factor(self.rng.integers(2, 5), skew=0.6)] for _ in range(2))
        b[a == a[0]] = b[0]
        self.add_factor(2)
        self.terms += ["g0:g1", "g1:g2"][: self.rng.integers(1, 3)]
        self.fill_terms(max(self.n_terms, 6))

    def build_separated_problem(self):
        flag = self.add_term("x", self.rng.permutation(self.n) < self.rng.integers(1, 5))
        self.fill_terms()
        self.draw_response()
        a, b, c = (self.columns[name] for name in self.rng.permutation(self.terms[1:])[:3])
        score = a + b + c * self.rng.integers(2)
        low = score < np.quantile(score, self.rng.choice([0.5, 0.8]))
        rows = low if self.rng.random() < 0.6 else self.columns[flag] > 0
        if self.family.name == "binomial" and rows is low:
            self.y = 1.0 - low
        elif (self.family.name, self.family.link) == ("gaussian", "identity") and rows is low:
            self.y = score.round(6)
        else:
            self.y[rows] = 1e-3 * ((self.family.power or 0) >= 2)

    def build_outliers_problem(self):
        self.n = max(self.n, 20)
        if self.rng.random() < 0.5:
            self.add_factor(self.rng.integers(2, 5))
        self.fill_terms(self.n_terms - 1)
        self.draw_response()
        numbers = [name for name in self.terms if name[0] == "x"]
        value = self.rng.choice([-1, 1]) * (10.0 ** self.rng.integers(2, 10) - 1)
        rows = self.rng.permutation(self.n)
        rows = rows[np.argsort(self.y[rows], kind="stable")] if self.rng.random() < 0.6 else rows
        for name in self.rng.permutation(numbers)[: self.rng.integers(1, 3)]:
            self.columns[name][rows[: self.rng.integers(1, 3)]] = value
            rows = rows if self.rng.random() < 0.3 else rows[2:]
        self.add_interactions(self.rng.integers(3))

    def build_collinear_problem(self):
        self.fill_terms(rho=self.rng.choice([0.95, 0.999, 0.999999]), digits=6)
        self.terms += ["I(x0^2)", "I(x0^3)"][: self.rng.integers(3)]

    def build_scales_problem(self):
        self.fill_terms(self.n_terms - 1)
        self.draw_response()
        for name, values in self.columns.items():
            shifted, power = values + self.rng.choice([0, 0, 2000]), self.rng.integers(-6, 7)
            self.columns[name] = np.array([float(f"{value:.2f}e{power}") for value in shifted])
        if self.family.power not in (None, 1):
            self.y *= 10.0 ** self.rng.integers(-5, 6)
        self.add_interactions(self.rng.integers(3))

    def build_wide_problem(self):
        self.n = int(self.rng.integers(7, 11))
        self.add_factor(4)
        self.add_factor(3)
        self.fill_terms(self.n - 2)

    def build_totals_problem(self):
        self.fill_terms(self.n_terms - 2)
        for _ in range(2):
            parts = self.rng.permutation(self.terms)[: self.rng.integers(2, 4)]
            total = sum(self.columns[name] * self.rng.choice([1, 1, -1]) for name in parts)
            self.add_term("x", total.round(6))
        self.rng.shuffle(self.terms)

    def build_recoded_problem(self):
        codes = self.columns[self.add_factor(self.rng.integers(3, 6))]
        self.add_term("x", (self.columns[self.add_numeric()] * 1.8 + 32).round(6))
        recodings = [("x", codes), ("x", codes > 0), ("g", codes.max() - codes), ("g", codes > 1)]
        for index in self.rng.permutation(4)[:2]:
            self.add_term(*recodings[index])
        self.fill_terms()
        self.rng.shuffle(self.terms)

    def build_nested_problem(self):
        self.n = max(self.n, 30)
        codes = self.columns[self.add_factor(self.rng.integers(5, 10))]
        self.add_term("g", codes // 2)
        self.add_term("g", codes // 4)
        self.add_term("x", self.rng.normal(size=10).round(1)[codes])
        self.fill_terms()
        self.rng.shuffle(self.terms)

    def build_shared_level_problem(self):
        self.n = max(self.n, 30)
        absent = self.rng.permutation(self.n) < self.rng.integers(1, 5)
        for _ in range(self.rng.integers(2, 5)):
            self.columns[self.add_factor(self.rng.integers(2, 4))][absent] = 9
        self.add_term("x", absent)
        self.fill_terms()
        self.rng.shuffle(self.terms)

    def build_one_hot_problem(self):
        for levels in (self.rng.integers(2, 5), 2):
            codes = self.rng.integers(levels, size=self.n)
            for level in range(levels):
                self.add_term("x", codes == level)
        self.fill_terms()
        self.add_interactions(self.rng.integers(2))

    def build_many_levels_problem(self):
        self.n = int(self.rng.choice([60, 100, 200]))
        for _ in range(3):
            self.add_factor(self.rng.integers(5, 13), skew=0.85)
        self.fill_terms(5)

    def build_slopes_problem(self):
        self.n = max(self.n, 40)
        self.add_numeric()
        self.add_numeric()
        self.add_factor(self.rng.integers(3, 7), skew=0.6)
        self.add_term("x", self.rng.random(self.n) < 0.15)
        self.terms += ["x0:g2", "x1:x3", "x0:x3", "x1:g2"][: self.rng.integers(2, 5)]

    def build_duplicated_problem(self):
        copies, self.n = max(self.n, 30), int(self.rng.integers(8, 20))
        self.add_factor(3)
        self.fill_terms(digits=0)
        if self.rng.random() < 0.5:
            self.draw_response()
        rows, self.n = self.rng.integers(self.n, size=copies), copies
        self.columns = {name: values[rows] for name, values in self.columns.items()}
        self.y = None if self.y is None else self.y[rows]

    def build_large_problem(self):
        is_fast = self.family.concave and self.family.unbounded and not self.family.estimates_theta
        self.n = int(self.rng.choice([30, 60, 100]))
        for _ in range(self.rng.integers(3)):
            self.add_factor(3, skew=0.4)
        self.fill_terms(
            self.rng.integers(9, 12) if is_fast else 9, rho=self.rng.choice([0, 0.5, 0.9])
        )
        if self.rng.random() < 0.3:
            last, a, b = [name for name in self.terms if name[0] == "x"][:3]
            self.columns[last] = (self.columns[a] + self.columns[b]).round(6)

    def sparsify_response(self):
        """With probability 0.8, zero all but a few responses, so larger models are separated."""
        if (self.family.power or 0) < 2 and self.rng.random() < 0.8:
            self.sparse = False
            self.draw_response()
            self.y *= self.rng.integers(1, 6) if self.family.name != "binomial" else 1
            nonzero_rows = self.rng.permutation(np.flatnonzero(self.y))
            self.y[nonzero_rows[self.rng.integers(2, 4 + self.n // 8) :]] = 0

    def add_term(self, prefix, values):
        """Add a term and return its name. `prefix` is "x" for numeric and "g" for a factor."""
        name = f"{prefix}{len(self.columns)}"
        self.columns[name] = np.array(values, float if prefix == "x" else int)
        self.terms.append(name)
        return name

    def add_numeric(self):
        return self.add_term("x", self.rng.normal(size=self.n).round(self.rng.integers(1, 3)))

    def add_factor(self, levels, skew=1.0):
        weights = skew ** np.arange(levels)
        return self.add_term("g", self.rng.choice(levels, self.n, p=weights / weights.sum()))

    def fill_terms(self, terms=None, rho=0.0, digits=None):
        digits = self.rng.integers(1, 3) if digits is None else digits
        values = self.rng.normal(size=self.n)
        while len(self.terms) < (terms or self.n_terms):
            values = rho * values + np.sqrt(1 - rho**2) * self.rng.normal(size=self.n)
            self.add_term("x", values.round(digits))

    def add_interactions(self, count):
        pairs = [f"{a}:{b}" for a, b in itertools.combinations(self.columns, 2)]
        self.terms += self.rng.permutation(pairs)[:count].tolist()

    def draw_response(self):
        rng, family, eta = self.rng, self.family, np.zeros(self.n)
        for name, values in self.columns.items():
            effect = rng.normal(size=20)[values] if name[0] == "g" else rng.normal() * values
            eta += effect * (rng.random() < 0.6)
        eta = (eta - eta.mean()) * rng.choice([0.3, 1, 2]) / (eta.std() + 1e-9)
        eta = eta.clip(-4, 3) + (-1.7 if self.sparse else rng.choice([0, 1]))
        mean = np.exp(eta)
        if family.name == "binomial":
            self.y = (rng.random(self.n) < mean / (1 + mean)).astype(float)
        elif (family.name, family.link) == ("gaussian", "identity"):
            self.y = (eta + rng.normal(size=self.n)).round(2)
        elif family.power in (None, 1):
            overdispersion = rng.gamma(1.5, 1 / 1.5, self.n) ** rng.integers(2)
            self.y = rng.poisson(mean * overdispersion).astype(float)
        elif family.name == "tweedie":
            self.y = rng.gamma(2 * rng.poisson(mean), 0.5).round(2)
        else:
            shape = rng.choice([1, 3, 10])
            self.y = (mean * rng.gamma(shape, 1 / shape, self.n)).round(3) + 0.01

    def build_frame(self):
        if self.y is None:
            self.draw_response()
        rng, letters = self.rng, np.array(list("abcdefghijklmnopqrst"))
        columns = {k: letters[v] if k[0] == "g" else v for k, v in self.columns.items()}
        columns["y"] = self.y
        if rng.random() < 0.25:
            columns["w"] = w = rng.choice([0, 1, 1, 2, 3, 5], self.n).astype(float)
            if self.family.name == "binomial" and rng.random() < 0.5:
                columns["y"] = rng.binomial(w.astype(int), 0.05 + 0.8 * self.y) / np.maximum(w, 1)
        if self.family.unbounded and rng.random() < 0.25:
            columns["o"] = rng.normal(0, 0.5, self.n).round(2)
        return pd.DataFrame(columns)


def _draw_constraints(rng, terms, is_wide):
    """Return random constraints on distinct terms that are always feasible together."""
    if rng.random() < 0.65:
        return {}
    a, b, c, d = rng.permutation([t for t in terms if parse_powers(t).total() == 1])[:4].tolist()
    choices = {
        "keep": [a],
        "groups": [[b, c]],
        "requires": {rng.choice([c, d]).item(): [rng.choice([a, b]).item()]},
        "exclusive": [[rng.choice([a, b]).item(), d]],
        "max_size": int(rng.integers(2, 5)),
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.4}
    if "keep" in chosen and (is_wide or "max_size" in chosen):
        del chosen["keep"]
    return chosen
