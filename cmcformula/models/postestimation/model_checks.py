"""Simulated responses, quantile residuals and the table of tests of a model's assumptions."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import MAX_COUNT, validate_integer
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.formula.coding.levels import format_level
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.messages import describe_model
from cmcformula.report.document import Block, Table
from cmcformula.report.formatting.estimate_table import EstimateTable
from cmcformula.report.formatting.numbers import format_p_values
from cmcformula.resampling.runs import make_random_generator

_SIGNIFICANCE_LEVEL = 0.05
_COLUMNS = ["estimate", "statistic", "df", "p_value"]


def spawn_generator(seed: Any, stream: int = 0) -> np.random.Generator:
    """Return a generator that is independent of that of `seed`, and of every other `stream`.

    Residuals would not be uniform if they reused the random numbers that generated the response.
    """
    return make_random_generator(seed).spawn(stream + 1)[stream]


def simulate_responses(model: Fitted, nsim: Any, seed: Any) -> pd.DataFrame:
    """Implement `Fit.simulate`."""
    max_count = MAX_COUNT // len(model.obs.weights)
    nsim = validate_integer("nsim", nsim, minimum=1, maximum=max_count)
    responses = model.diagnostics.iterate_responses(spawn_generator(seed, stream=1))
    if model.obs.robust:
        raise CmcError(
            "simulate needs the distribution of the response, which robust errors leave "
            "unspecified; refit without cluster=, robust= and survey_weights=, with a random "
            "term for any clusters"
        )
    draws = list(islice(responses, nsim))
    if isinstance(draws[0], pd.Categorical):
        categories = _restore_categories(model.design, draws[0].categories)
        draws = [y.rename_categories(categories) for y in draws]
    columns = {f"sim_{i}": y for i, y in enumerate(draws, 1)}
    return model.design.pad_dropped_rows(pd.DataFrame(columns, model.design.index))


def _restore_categories(design: Design, levels: pd.Index) -> pd.Index:
    """Return the data's values for `levels`, unless the formula computes or relabels them."""
    frame, labels = design.spec.frame, list(map(format_level, levels))
    for name in frame.find_columns(design.spec.response)[:1]:
        values = {format_level(value): value for value in frame.get_series(name).dropna().unique()}
        if values.keys() >= set(labels):
            return pd.Index([values[label] for label in labels])
    return levels


def build_assumption_table(model: Fitted) -> EstimateTable:
    """Implement `Fit.check_assumptions`. The notes describe each failure and its remedy."""
    tests = model.diagnostics.run_assumption_tests()
    rows = [[getattr(test, name) for name in _COLUMNS] for test in tests]
    index = pd.Index([test.name for test in tests], dtype=str, name="test")
    frame = pd.DataFrame(rows, index, _COLUMNS, dtype=float)
    table = EstimateTable(frame.assign(failed=frame["p_value"] < _SIGNIFICANCE_LEVEL))
    notes = []
    for test, has_failed in zip(tests, table["failed"], strict=True):
        if has_failed:
            p_text = format_p_values([test.p_value], 2)[0]
            p_text = p_text.replace("<", "< ") if "<" in p_text else f"= {p_text}"
            notes.append(f"The test of {test.name} fails (p {p_text}). {test.advice}")
        elif np.isnan(test.p_value):
            notes.append(f"The test of {test.name} is not available. {test.advice}")
    if not tests:
        errors = " with robust errors" * bool(model.obs.robust)
        notes.append(
            f"No test applies to these data and {describe_model(model.likelihood)}{errors}."
        )
    table.notes = tuple(notes) or (f"No test fails at the {_SIGNIFICANCE_LEVEL:.0%} level.",)
    return table


def format_assumption_table(table: EstimateTable) -> list[Block]:
    """Format a nonempty table for the report, with its failed tests emphasised."""
    if table.empty:
        return []
    first, *notes = table.summary().blocks
    assert isinstance(first, Table)
    emphasis = np.flatnonzero(table["failed"]).tolist()
    return [replace(first, title="Tests of assumptions", emphasis=emphasis), *notes]
