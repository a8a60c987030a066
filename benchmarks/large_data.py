"""Benchmarks with many rows or levels: selection, time limits and post-selection calls."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.measurement import Table, monitor_memory, time_call
from benchmarks.problems import make_problem
from cmcformula import CmcWarning, cmc, glm, lm, load
from cmcformula.sklearn import CMCClassifier


def _make_factor_problem(name: str, levels: int, seed: int) -> pd.DataFrame:
    data = make_problem(name, seed)[0]
    return data.assign(g=np.random.default_rng(seed).integers(levels, size=len(data)).astype("U"))


def _simulate_claims(seed: int) -> pd.DataFrame:
    """Simulate 80,000 counts, with four factors and three numeric predictors."""
    rng, n = np.random.default_rng(seed), 80_000
    data = pd.DataFrame(
        {f"f{k}": rng.choice(list("abcdefghijklmnop")[:k], n) for k in (3, 6, 9, 13)}
    )
    data = data.assign(**{name: rng.gamma(2, size=n) for name in ("u", "v", "w")})
    return data.assign(y=rng.poisson(np.exp(0.1 * data.u + 0.1 * (data.f3 == "a") - 2)))


def _build_tall_calls(seed: int, directory: Path) -> dict[str, Callable[[], Any]]:
    calls: dict[str, Callable[[], Any]] = {}
    for family in ("gaussian", "binomial", "poisson"):
        data = _make_factor_problem(f"{family}-dense-100000-20-0.5", 2000, seed)
        data["g"] = "g" + data["g"]
        call = partial(cmc, "y ~ .", data, family, keep=["g"], n_jobs=1)
        calls[f"{family}: 100,000 rows, 20 candidates, 2,000 levels kept"] = call
    calls["The last, with time_limit=2"] = partial(call, time_limit=2)
    counts = make_problem("poisson-dense-1000000-20-0.5", seed)[0]
    counts["y"] *= np.random.default_rng(seed).integers(3, size=len(counts))
    calls["Negative binomial: 1,000,000 rows, time_limit=2"] = partial(
        cmc, "y ~ .", counts, "negative_binomial", time_limit=2, n_jobs=1
    )
    calls["Its full model alone"] = partial(glm, "y ~ .", counts, "negative_binomial")
    formula, claims = "y ~ f9 + f13 + (f3 + f6 + u + v + w)^2", _simulate_claims(seed)
    calls["poisson: 80,000 rows, 7 variables with interactions"] = partial(
        cmc, formula, claims, "poisson", n_jobs=1
    )
    calls["Profile intervals for its full model"] = glm(formula, claims, "poisson").confint
    grouped = _make_factor_problem("binomial-dense-20000-10-0.5", 200, seed)
    selection = cmc("y ~ .", grouped.assign(g="g" + grouped["g"]), "binomial", keep=["g"])
    calls["report(): 20,000 rows, 200 levels kept"] = partial(
        selection.report, directory / "page.html"
    )
    weak = cmc("y ~ .", *make_problem("binomial-null-20000-24-0.5", seed))
    calls["average(time_limit=2) of 24 weak terms"] = partial(weak.average, "aic", time_limit=2)
    return calls


@threadpool_limits.wrap(1)
def run_tall_problems(seed: int) -> Table:
    """Time a kept factor with 2,000 levels, time limits on slow fits, and profile intervals."""
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="ignore", category=CmcWarning),
    ):
        for name, call in _build_tall_calls(seed, Path(directory)).items():
            with monitor_memory() as memory:
                seconds, result = time_call(call, min_seconds=0)
            row = {"Call": name, "Seconds": seconds, "Process peak, MB": memory.peak}
            if hasattr(result, "selections"):
                row["Selections proven"] = f"{result.selections['proven'].sum()} of 12"
            rows.append(row)
    return Table("Many rows and levels, one thread", rows)


def _build_workflow_calls(n: int, seed: int, directory: Path) -> dict[str, Callable[[], Any]]:
    data = _make_factor_problem(f"binomial-dense-{n}-10-0.5", 4, seed)
    data["g"] = "g" + data["g"]
    select = partial(cmc, "y ~ . + x1:g", data, "binomial", n_jobs=1)
    selection, file = select(), directory / "model.json"
    fit, average = selection.full, selection.average("aic", delta=2)
    return {
        "cmc": select,
        "cmc(max_terms=4, max_correlation=0.4)": partial(select, max_terms=4, max_correlation=0.4),
        "lm, with its summary": lambda: str(lm("x2 ~ .", data).summary()),
        "vif": fit.vif,
        "top(delta=2)": partial(selection.top, criterion="aic", delta=2),
        "average(delta=2)": partial(selection.average, "aic", delta=2),
        "Its predict(se_fit=True)": partial(average.predict, data, se_fit=True),
        "select(terms=)": partial(selection.select, terms=["x1", "g"]),
        "effects": fit.effects,
        "cross_validate(5)": partial(selection.cross_validate, 5, seed=seed),
        "save, load and predict": lambda: load(fit.save(file)).predict(data),
        "CMCClassifier.fit": partial(CMCClassifier().fit, data.drop(columns="y"), data["y"]),
        "report": partial(selection.report, directory / "page.html"),
    }


@threadpool_limits.wrap(1)
def run_workflow_benchmark(seed: int) -> Table:
    """Time the workflow of a logistic selection among 12 terms, at 200 and 200,000 rows."""
    rows: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as directory:
        for n in (200, 200_000):
            for name, call in _build_workflow_calls(n, seed, Path(directory)).items():
                seconds = time_call(call, min_seconds=0.3)[0]
                rows.setdefault(name, {"Call": name})[f"{n:,} rows, s"] = seconds
    return Table("Around a logistic selection among 12 terms, one thread", list(rows.values()))
