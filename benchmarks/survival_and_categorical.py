"""Cox, conditional logistic, ordinal and multinomial models on one thread, against R."""

from functools import partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.measurement import DIFFER, Table, format_agreement, format_proven_sizes, time_call
from benchmarks.peers import run_formula_in_r, run_in_r
from benchmarks.problems import simulate_data
from benchmarks.public_data import load_complete_rows, time_selection
from cmcformula import coxph

_STEP_SECONDS = 60
_SIMULATED = (
    ("cox", 20), ("cox", 30), ("ordinal", 20), ("ordinal", 30), ("multinomial", 20), ("clogit", 30),
)  # fmt: skip
_PUBLIC = (
    ("survival/pbc", "Surv(time, status == 2) ~ . - id", "cox"),
    (
        "survival/nwtco",
        "Surv(edrel, rel) ~ (instit + histol + factor(stage) + study + age)^2",
        "cox",
    ),
    ("survival/flchain", "Surv(futime, death) ~ (age + sex + kappa + lambda + mgus)^2", "cox"),
    ("psych/bfi", "education ~ .", "ordinal"),
    ("AER/BankWages", "job ~ (education + gender + minority)^2", "multinomial"),
    ("modeldata/hpc_data", "class ~ .", "multinomial"),
)


def simulate_problem(family: str, n: int, p: int, seed: int) -> tuple[str, pd.DataFrame]:
    """Return a formula and data with correlated predictors whose effects decay from z = 4."""
    rng = np.random.default_rng([seed, p])
    x = simulate_data("gaussian", "null", n, p, 0.5, rng).drop(columns="y")
    z = [rng.permutation(4 / np.sqrt(np.arange(1, p + 1))) * rng.choice([-1, 1], p) for _ in "abcd"]
    eta = x.to_numpy() @ np.transpose(z) * np.sqrt(1.6 / n)
    if family == "cox":
        time, end = rng.exponential(np.exp(-1.2 * eta[:, 0])), rng.exponential(2.5, n)
        time, status = np.ceil(100 * np.minimum(time, end)), 1 * (time < end)
        return "Surv(time, y) ~ .", x.assign(time=time, y=status)
    if family == "multinomial":
        return "y ~ .", x.assign(y=(1.5 * eta + rng.gumbel(size=(n, 4))).argmax(axis=1))
    latent = 2 * eta[:, 0] + rng.logistic(size=n)
    if family == "ordinal":
        return "y ~ .", x.assign(y=np.searchsorted([-1.2, 0, 1.2], latent))
    cases = latent == np.repeat(latent.reshape(-1, 4).max(axis=1), 4)
    return f"y ~ {' + '.join(x)} + strata(set)", x.assign(set=np.arange(n) // 4, y=1 * cases)


@threadpool_limits.wrap(1)
def run_other_models(seed: int) -> Table:
    """Time simulated (n = 1,000) and public problems, against R's heuristic step."""
    problems = [(f"{p} predictors", *simulate_problem(f, 1000, p, seed), f) for f, p in _SIMULATED]
    problems += [
        (source, formula, load_complete_rows(source, formula), f) for source, formula, f in _PUBLIC
    ]
    rows = []
    for name, formula, data, family in problems:
        seconds, selection, choices = time_selection(formula, data, family)
        if seconds < 1:
            seconds = time_call(partial(time_selection, formula, data, family))[1][0]
        row = {"Class": family, "Problem": name, "df": selection.df, "cmc, s": seconds}
        row["Sizes proven"] = format_proven_sizes(selection)
        if family != "clogit" and (
            run := run_formula_in_r("step", formula, data, family, _STEP_SECONDS)
        ):
            row["step, s"] = run.formatted_seconds
            if run.answer is not None:
                excess = round(run.answer[0] - choices.loc["AIC", "value"], 2) + 0.0
                row["Ratio"] = run.seconds / seconds
                row["step's excess AIC"] = excess if excess >= 0 else DIFFER
        rows.append(row)
    return Table("Survival, matched sets and categories, one thread", rows)


@threadpool_limits.wrap(1)
def run_million_row_cox(seed: int) -> Table:
    """Time coxph() on 1,000,000 rows by 20 columns, against R."""
    formula, data = simulate_problem("cox", 1_000_000, 20, seed)
    seconds, fit = time_call(partial(coxph, formula, data), min_seconds=0)
    row = {"coxph, s": seconds}
    if (run := run_in_r("coxph", data, "cox")) and run.answer is not None:
        row |= {"R, s": run.seconds, "Ratio": run.seconds / seconds}
        row["Answers"] = format_agreement(np.isclose(run.answer[0], fit.deviance, rtol=1e-9))
    return Table("coxph() on 1,000,000 rows by 20 columns, one thread", [row])
