"""The calls that follow a selection, on few rows and on many."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.measurement import Table
from cmcformula import Selection, cmc, compare_models, impute_data

ROW_COUNTS = (200, 200_000)
FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 + x5 + x6 + x7 + f"
_REPEATS = 3

# Each call gets a new logistic selection whose chosen model is already fitted, and its data.
CALLS: dict[str, Callable[[Selection, pd.DataFrame], Any]] = {
    "sel.tidy()": lambda sel, data: sel.tidy(),
    "sel.test_terms()": lambda sel, data: sel.test_terms(),
    "fit.emmeans('f').pairs()": lambda sel, data: sel.full.emmeans("f").pairs(),
    "fit.effects(at=)": lambda sel, data: sel.model.effects(at={"x0": [-1, 1]}),
    "fit.simulate(10)": lambda sel, data: sel.model.simulate(10, seed=1),
    "fit.residuals('quantile')": lambda sel, data: sel.model.residuals("quantile", seed=1),
    "a Poisson refit and check_assumptions()": lambda sel, data: sel.model.update(
        family="poisson"
    ).check_assumptions(),
    "impute_data(m=2)": lambda sel, data: impute_data(data.assign(x0=data.x0[::2]), 2, seed=0),
    "sel.summary()": lambda sel, data: str(sel.summary()),
    "cmc(fit)": lambda sel, data: cmc(sel.full, n_jobs=1),
    "fit.update(survey_strata=)": lambda sel, data: sel.model.update(survey_strata="f").vcov,
    "fit.score_data(data)": lambda sel, data: str(sel.model.score_data(data)),
    "sel.validate(2).shrunken_model": lambda sel, data: sel.validate(2, seed=1).shrunken_model,
    'sel.cross_validate(2, by="size")': lambda sel, data: sel.cross_validate(2, by="size", seed=1),
    "cmc(formula, 5 frames)": lambda sel, data: cmc(FORMULA, make_frames(data), "binomial"),
    "sel.make_table(crude=True)": lambda sel, data: sel.make_table(crude=True),
    "fit.make_table()": lambda sel, data: sel.model.make_table(),
    "fit.update(firth=True).confint()": lambda sel, data: sel.model.update(firth=True).confint(),
    "compare_models(...)": lambda sel, data: compare_models([sel.model, sel.select("bic")]),
    "cmc(..., treatment=)": lambda sel, data: cmc(FORMULA, data, "binomial", treatment="x2"),
    "sel.average(delta=2).save()": lambda sel, data: _save_average(sel),
}


def make_data(row_count: int, seed: int) -> pd.DataFrame:
    """Draw correlated predictors and a factor `f`; `x0`, `x1` and `f` affect the binary `y`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 8)) + rng.normal(size=(row_count, 1))
    data = pd.DataFrame(x).add_prefix("x").assign(f=rng.choice(list("abc"), row_count))
    eta = 0.8 * data["x0"] - 0.5 * data["x1"] + 1.5 * (data["f"] == "b")
    return data.assign(y=(eta + rng.logistic(size=row_count) > 0).astype(int))


def _save_average(selection: Selection) -> None:
    with tempfile.TemporaryDirectory() as directory:
        selection.average("aicc", delta=2).save(f"{directory}/average.json")


def make_frames(data: pd.DataFrame) -> list[pd.DataFrame]:
    """Return 5 imputations of `data`, in which a fifth of `x2` has the values of other rows."""
    x, is_imputed = data["x2"], data.index % 5 == 0
    return [data.assign(x2=x.mask(is_imputed, np.roll(x, shift))) for shift in range(1, 6)]


def _time_first_call(call: Callable[[Selection, pd.DataFrame], Any], data: pd.DataFrame) -> float:
    selection = cmc(FORMULA, data, "binomial", n_jobs=1)
    selection.select()
    started = time.process_time()
    call(selection, data)
    return time.process_time() - started


@threadpool_limits.wrap(1)
def run_analysis_calls(seed: int) -> Table:
    """Time the calls that follow a logistic selection, at 200 and 200,000 rows."""
    rows: list[dict[str, Any]] = [{"Call": f"`{name}`"} for name in CALLS]
    for row_count in ROW_COUNTS:
        data = make_data(row_count, seed)
        for row, call in zip(rows, CALLS.values(), strict=True):
            times = [_time_first_call(call, data) for _ in range(_REPEATS)]
            row[f"{row_count:,} rows, ms"] = 1000 * float(np.median(times))
    return Table("After a logistic selection among 9 terms, CPU time on one thread", rows)
