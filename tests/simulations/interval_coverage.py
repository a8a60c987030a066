"""The coverage and length of `Selection.tidy`'s intervals, and the size of `test_terms`.

    python tests/simulations/interval_coverage.py REPLICATES [CLASS ...]

Each class has two fixed designs, and each replicate draws a response. An interval's target is the
coefficient of the chosen formula under the true distribution. BIC rarely chooses a noise term, so
it gets further replicates, except in SLOW_CLASSES; they are analysed only if it does.
"""

import sys
import warnings
from functools import cache

import numpy as np
import pandas as pd
from scipy import special

from cmcformula import CMC, CmcWarning, cmc, glm, precompile

CRITERIA = {"CMC": CMC(), "AIC": "aic", "BIC": "bic"}
BIC_MULTIPLE, SLOW_CLASSES = 3, ("mixed", "imputed")
STRONG_EFFECT, NULL_EFFECT = 5, 0.25  # in standard errors
CUTS = np.array([-np.inf, -1, 0.3, 1.5, np.inf])
# name: row count, family, and the approximate standard deviation of a row's score
CLASSES = {
    "least squares": (300, "gaussian", 1.0),
    "40 rows": (40, "gaussian", 1.0),
    "logistic": (500, "binomial", 2.3),
    "Poisson": (300, "poisson", 0.6),
    "Cox": (300, "cox", 1.3),
    "ordinal": (400, "ordinal", 1.9),
    "multinomial": (500, "multinomial", 2.5),
    "mixed": (300, "gaussian", 1.0),
    "clustered": (400, "gaussian", 1.5),
    "imputed": (300, "gaussian", 1.1),
}
# name: the candidate terms, the correlation of adjacent predictors, and the active terms' effects
# in units of the score's standard deviation over the root of the row count
DESIGNS = {
    "correlated": ([f"x{j}" for j in range(10)], 0.9, {"x0": 18, "x4": 6, "x7": -4}),
    "factors": (
        ["x0", "x1", "x2", "x3", "f", "g", "h", "I(x0^2)", "x1:f", "x2:x3", "x0:g"],
        0.5,
        {"x0": 10, "x1": 3, "f": 5, "x1:f": 5, "x3": -2},
    ),
}


class Scenario:
    """A fixed design with its true linear predictor, for one class of model."""

    def __init__(self, name, design):
        self.name, (self.n, self.family, scale) = name, CLASSES[name]
        self.terms, correlation, self.effects = DESIGNS[design]
        self.seed = [list(CLASSES).index(name), list(DESIGNS).index(design)]
        rng, n = np.random.default_rng(self.seed), self.n
        lags = np.abs(np.subtract.outer(range(10), range(10)))
        self.covariance, self.group = correlation**lags, np.arange(n) // 5
        x = rng.normal(size=(n, 10))
        if name in ("mixed", "clustered"):
            x = 0.8 * x + 0.6 * rng.normal(size=(n, 10))[self.group]
        data = pd.DataFrame(x @ np.linalg.cholesky(self.covariance).T).add_prefix("x")
        for factor, levels in {"f": "abc", "g": "abc", "h": "abcd"}.items():
            data[factor] = pd.Categorical(rng.permutation(np.resize(list(levels), n)))
        self.data = data.assign(group=self.group)
        columns = {**data, "f": data["f"] == "b", "x1:f": data["x1"] * (data["f"] == "c")}
        eta = sum(effect * columns[term].to_numpy(float) for term, effect in self.effects.items())
        self.eta = eta * scale / np.sqrt(n) + (name == "Poisson")
        self.compute_targets = cache(self._compute_targets)

    def compute_probabilities(self):
        if self.family == "ordinal":
            return np.diff(special.expit(CUTS - self.eta[:, None]), axis=1)
        return special.softmax(np.outer(self.eta, [0, 1, 0.5]), axis=1)

    def draw_response(self, rng):
        eta, n = self.eta, self.n
        if self.family == "binomial":
            return {"y": rng.binomial(1, special.expit(eta))}
        if self.family == "poisson":
            return {"y": rng.poisson(np.exp(eta))}
        if self.family == "cox":
            time, censoring = rng.exponential(np.exp(-eta)), rng.exponential(3, n)
            return {"time": np.minimum(time, censoring), "event": time < censoring}
        if self.family in ("ordinal", "multinomial"):
            codes = rng.multinomial(1, self.compute_probabilities()).argmax(axis=1)
            return {"y": pd.Categorical(codes, ordered=True)}
        noise = rng.normal(size=n)
        if self.name == "clustered":
            noise *= np.exp(0.3 * self.data["x1"].to_numpy())
        if self.name in ("mixed", "clustered"):
            noise += 0.7 * rng.normal(size=n)[self.group]
        return {"y": eta + noise}

    def format_formula(self, terms):
        response = "Surv(time, event)" if self.family == "cox" else "y"
        return f"{response} ~ {' + '.join(terms) or 1}"

    def run_selection(self, rng):
        data = self.data.assign(**self.draw_response(rng))
        formula = self.format_formula(self.terms + ["(1 | group)"] * (self.name == "mixed"))
        options = {"cluster": "group"} if self.name == "clustered" else {}
        if self.name == "imputed":
            # Values are missing at random, given the response.
            probability = special.expit(data["y"] / data["y"].std() / 2 - 1)
            for name in ("x2", "x3", "x4"):
                data[name] = data[name].mask(rng.random(self.n) < probability)
            options = {"na_action": "impute", "seed": int(rng.integers(10**9))}
        return cmc(formula, data, self.family, criteria=list(CRITERIA.values()), **options)

    def _compute_targets(self, terms):
        """Fit the formula to the true means or probabilities; for Cox, to 200 stacked samples."""
        formula, data, eta = self.format_formula(terms), self.data, self.eta
        if self.family == "cox":
            return glm(f"{formula} + strata(sample)", self.stack_samples(), "cox").coef
        if self.family in ("ordinal", "multinomial"):
            probabilities = self.compute_probabilities()
            codes = np.arange(probabilities.size) // self.n
            stacked = pd.concat([data] * probabilities.shape[1], ignore_index=True)
            stacked["y"] = pd.Categorical(codes, ordered=True)
            return glm(formula, stacked, self.family, weights=probabilities.T.ravel()).coef
        if self.family != "gaussian":
            mean = special.expit(eta) if self.family == "binomial" else np.exp(eta)
            return glm(formula, data.assign(y=mean), f"quasi{self.family}").coef
        x = glm(formula, data.assign(y=eta)).model_matrix()
        covariance = np.eye(self.n)
        if self.name == "mixed":
            covariance += 0.7**2 * np.equal.outer(self.group, self.group)
        weighted = np.linalg.solve(covariance, x).T
        return pd.Series(np.linalg.solve(weighted @ x.to_numpy(), weighted @ eta), x.columns)

    @cache  # noqa: B019
    def stack_samples(self):
        rng = np.random.default_rng([*self.seed, 0])
        samples = [self.data.assign(**self.draw_response(rng), sample=i) for i in range(200)]
        return pd.concat(samples, ignore_index=True)

    def find_term(self, column):
        """Return the term of a column name, by removing the factors' levels."""
        return ":".join(part[0] if part[0] in "fgh" else part for part in column.split(":"))

    def iter_records(self, selection, label):
        """Yield a record for each interval of a term, and for each joint test of a true null."""
        criterion = CRITERIA[label]
        table, terms = selection.tidy(criterion), selection.select(criterion).terms
        columns = table[["estimate", "std_error", "conf_low", "conf_high"]].to_numpy().T
        (estimate, error, low, high), target = columns, self.compute_targets(terms).to_numpy()
        owners, signal = np.array([*map(self.find_term, table["term"])]), np.abs(target) / error
        for i in np.flatnonzero(np.isin(owners, terms)):
            yield {
                "kind": "active" if owners[i] in self.effects else "noise",
                "is_covered": low[i] <= target[i] <= high[i],
                "is_covered_unadjusted": abs(estimate[i] - target[i]) <= 1.96 * error[i],
                "length": (high[i] - low[i]) / (2 * 1.96 * error[i]),
                "is_strong": signal[i] > STRONG_EFFECT,
            }
        for term in terms:
            if (owners == term).sum() < 2 or signal[owners == term].max() > NULL_EFFECT:
                continue
            test = selection.test_terms(criterion).loc[term]
            yield {
                "kind": "test",
                "is_covered": test["p_value"] > 0.05,
                "is_covered_unadjusted": special.chdtrc(test["df"], test["statistic"]) > 0.05,
            }


def simulate_class(name, replicates, bic_multiple=1):
    """Return a row for each interval or test, from `replicates` responses on each design."""
    records = []
    with warnings.catch_warnings(action="ignore", category=CmcWarning):
        for design in DESIGNS:
            scenario = Scenario(name, design)
            for index in range(replicates * bic_multiple):
                selection = scenario.run_selection(
                    np.random.default_rng([*scenario.seed, 1, index])
                )
                is_extra = index >= replicates
                if is_extra and set(selection.selections["terms"].iloc[-1]) <= set(
                    scenario.effects
                ):
                    continue
                for label in ["BIC"] if is_extra else CRITERIA:
                    keys = {"class": name, "design": design, "criterion": label}
                    rows = scenario.iter_records(selection, label)
                    records += [keys | r for r in rows if not is_extra or r["kind"] != "active"]
    return pd.DataFrame(records)


def summarise_records(records):
    """Return the coverages and error rates in percent, the counts, and the relative lengths."""
    noise, active, tests = (records[records["kind"] == k] for k in ("noise", "active", "test"))
    return pd.Series({
        "noise": 100 * noise["is_covered"].mean(),
        "unadjusted": 100 * noise["is_covered_unadjusted"].mean(),
        "noise count": len(noise),
        "active": 100 * active["is_covered"].mean(),
        "active count": len(active),
        "strong length": active["length"][active["is_strong"].astype(bool)].median(),
        "test size": 100 - 100 * tests["is_covered"].mean(),
        "unadjusted size": 100 - 100 * tests["is_covered_unadjusted"].mean(),
        "test count": len(tests),
    })  # fmt: skip


def print_summary(records, keys):
    table = records.groupby(keys, sort=False).apply(summarise_records)
    print(table.to_string(float_format="{:.4g}".format), flush=True)


if __name__ == "__main__":
    precompile()
    results = []
    for class_name in sys.argv[2:] or CLASSES:
        multiple = 1 if class_name in SLOW_CLASSES else BIC_MULTIPLE
        results.append(simulate_class(class_name, int(sys.argv[1]), multiple))
        print_summary(results[-1], ["class", "criterion"])
    for grouping in ("class", "design", "criterion"):
        print_summary(pd.concat(results), [grouping])
