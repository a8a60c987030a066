"""Benchmarks against other packages, with their results compared."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from threadpoolctl import threadpool_limits

from benchmarks.measurement import (
    DIFFER,
    Table,
    format_agreement,
    format_proven_sizes,
    monitor_memory,
    summarize_ratios,
    time_call,
)
from benchmarks.peers import run_abess, run_in_r
from benchmarks.problems import GLM, LEAST_SQUARES, make_problem
from cmcformula import CmcWarning, Selection, cmc, glm

_SLOW_PEER_SECONDS = 20
_WIDE_SEEDS, _WIDE_SIZES, _WIDE_SECONDS = 3, 20, 9


@threadpool_limits.wrap(1)
def _time_cmc(data: pd.DataFrame, family: str) -> tuple[float, Selection]:
    return time_call(lambda: cmc("y ~ .", data, family, n_jobs=1))


def _is_rss_equal(selection: Selection, rss: np.ndarray) -> bool:
    actual = selection.ml_set["deviance"].loc[1:]
    return len(actual) == len(rss) and np.allclose(actual, rss, rtol=1e-7, atol=0)


def _are_aic_and_bic_equal(selection: Selection, values: np.ndarray) -> bool:
    # BranchGLM stops its fits at a looser tolerance than R's.
    return np.allclose(selection.ml_set[["aic", "bic"]].min(), values, rtol=1e-6, atol=0)


def _compare_with_peer(
    names: list[str], seed: int, peer: str, agree: Callable[[Selection, np.ndarray], bool]
) -> tuple[list[dict[str, Any]], list[float]]:
    rows, ratios = [], []
    for name in names:
        data, family = make_problem(name, seed)
        seconds, selection = _time_cmc(data, family)
        row = {"Problem": name, "cmc, s": seconds, "Sizes proven": format_proven_sizes(selection)}
        if run := run_in_r(peer, data, family):
            ratios.append(run.seconds / seconds)
            answers = (
                "stopped" if run.answer is None else format_agreement(agree(selection, run.answer))
            )
            row |= {f"{peer}, s": run.seconds, "Ratio": ratios[-1], "Answers": answers}
        rows.append(row)
    return rows, ratios


def run_least_squares(seed: int) -> Table:
    """Time seven least-squares problems against lmSubsets."""
    rows, ratios = _compare_with_peer(LEAST_SQUARES, seed, "lmSubsets", _is_rss_equal)
    return Table("Least squares, one thread", rows, summarize_ratios(ratios))


def run_glms(seed: int) -> Table:
    """Time seven GLMs against BranchGLM's AIC run plus its BIC run."""
    rows, ratios = _compare_with_peer(GLM, seed, "BranchGLM", _are_aic_and_bic_equal)
    title = "GLMs, one thread: every size, against BranchGLM's AIC run plus its BIC run"
    return Table(title, rows, summarize_ratios(ratios))


def _is_no_worse(selection: Selection, deviances: np.ndarray) -> np.ndarray:
    """Return, by size from 1, whether `selection` is at most `deviances`, up to a tolerance."""
    actual = selection.ml_set["deviance"]
    return actual.loc[1 : len(deviances)].to_numpy() <= deviances + 1e-7 * actual[0]


def run_other_peers(seed: int) -> Table:
    """Compare with leaps (20 s timeout) and the heuristics step and abess."""
    rows = []
    for name in ["gaussian-sparse-1000-30-0.5", "gaussian-dense-1000-40-0.5", *LEAST_SQUARES, *GLM]:
        data, family = make_problem(name, seed)
        seconds, selection = _time_cmc(data, family)
        row: dict[str, Any] = {"Problem": name, "cmc, s": seconds}
        if family == "gaussian" and (run := run_in_r("leaps", data, family, _SLOW_PEER_SECONDS)):
            if run.answer is None:
                row["leaps, s"] = f"over {run.seconds}"
            else:
                answers = format_agreement(_is_rss_equal(selection, run.answer))
                row |= {"leaps, s": run.seconds, "leaps's answers": answers}
        if (run := run_in_r("step", data, family)) and run.answer is not None:
            excess = round(run.answer[0] - selection.ml_set["aic"].min(), 3) + 0.0
            row |= {"step, s": run.seconds, "step's excess AIC": excess if excess >= 0 else DIFFER}
        if (run := run_abess(data, family, data.shape[1] - 1)) and run.answer is not None:
            best = np.isclose(selection.ml_set["deviance"].loc[1:], run.answer, rtol=1e-7, atol=0)
            found = f"{best.sum()} of {len(best)}"
            row["abess, s"] = run.seconds
            is_consistent = _is_no_worse(selection, run.answer).all()
            row["abess's best sizes"] = found if is_consistent else DIFFER
        rows.append(row)
    return Table("leaps, step and abess, one thread", rows)


def run_wide_problems(seed: int) -> Table:
    """Compare with abess at n = 100, p = 1,000 and sizes up to 20."""
    rows, no_worse = [], []
    for family in ("gaussian", "binomial"):
        for problem_seed in range(seed, seed + _WIDE_SEEDS):
            data, _ = make_problem(f"{family}-few-100-1000-0.5", problem_seed)
            with (
                warnings.catch_warnings(action="ignore", category=CmcWarning),
                monitor_memory() as memory,
            ):
                call = partial(
                    cmc, "y ~ .", data, family, max_size=_WIDE_SIZES, time_limit=_WIDE_SECONDS
                )
                seconds, selection = time_call(call, min_seconds=0)
            row = {
                "Family": family,
                "Seed": problem_seed,
                "cmc, s": seconds,
                "Process peak, MB": memory.peak,
                "Proven up to size": int(selection.ml_set["proven"].cummin().sum()) - 1,
            }
            if (run := run_abess(data, family, _WIDE_SIZES)) and run.answer is not None:
                no_worse.append(_is_no_worse(selection, run.answer))
                row |= {"abess, s": run.seconds, "Sizes no worse": int(no_worse[-1].sum())}
            rows.append(row)
    notes = []
    if no_worse:
        notes.append(f"No worse than abess at {np.mean(no_worse):.1%} of sizes.")
    title = f"n = 100, p = 1,000, sizes 1 to 20, time_limit={_WIDE_SECONDS}, default threads"
    return Table(title, rows, notes)


def _fit_statsmodels(data: pd.DataFrame, family: str) -> float:
    formula = "y ~ " + " + ".join(data.columns[:-1])
    return smf.glm(formula, data, family=getattr(sm.families, family.title())()).fit().deviance


@threadpool_limits.wrap(1)
def run_million_row_glm(seed: int) -> Table:
    """Time glm() on 1,000,000 rows by 20 columns, against R and statsmodels."""
    rows = []
    for family in ("gaussian", "binomial"):
        data, _ = make_problem(f"{family}-dense-1000000-20-0.5", seed)
        seconds, fit = time_call(partial(glm, "y ~ .", data, family))
        peer_seconds, deviance = time_call(partial(_fit_statsmodels, data, family))
        row = {"Family": family, "glm, s": seconds, "statsmodels, s": peer_seconds}
        deviances = [deviance]
        if (run := run_in_r("glm", data, family)) and run.answer is not None:
            row["R, s"], peer_seconds = run.seconds, min(peer_seconds, run.seconds)
            deviances.append(run.answer[0])
        row["Ratio to the faster"] = peer_seconds / seconds
        row["Answers"] = format_agreement(np.allclose(deviances, fit.deviance, rtol=1e-9, atol=0))
        rows.append(row)
    return Table("glm() on 1,000,000 rows by 20 columns, one thread", rows)
