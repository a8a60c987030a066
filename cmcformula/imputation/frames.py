"""impute_data, which completes every column of a data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_integer
from cmcformula.errors import CmcError
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.clusters import ClusterArgument
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import validate_observed
from cmcformula.imputation.chains import run_chains
from cmcformula.imputation.problem import (
    MAX_INDICATORS,
    ImputationProblem,
    RowGroups,
    describe_column,
    is_identifier,
    make_column_block,
    sort_groupings,
)
from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.resampling.runs import make_random_generator

IMPUTATION_COUNT = 20
MAX_IMPUTATION_COUNT = 10_000


def impute_data(
    data: Any, m: int = IMPUTATION_COUNT, seed: Any = None, *, cluster: Any = None
) -> list[Any]:
    """Impute every missing value `m` times, by chained equations.

    Each incomplete column is regressed on all the others, with coefficients drawn from their
    posterior. Every imputed value is one that occurs in its column. The regressions are additive,
    so for a formula with interactions or splines use ``na_action="impute"`` instead.

    Parameters
    ----------
    data : DataFrame, polars frame or dict of columns
        Include the response. Text with a different value in most rows is not used as a predictor.
    m : int
        The number of imputations.
    seed : int or numpy Generator, optional
    cluster : str or array, optional
        The groups of dependent rows, as in `glm`. The regressions then have a random intercept,
        and a column that is constant within groups stays so.

    Returns
    -------
    list of DataFrame
        With the dtypes, levels and index of `data`; polars frames if it is one. `cmc`, `glm` and
        the other fitting functions take the list as their data.

    Examples
    --------
    >>> frames = impute_data({"x": [1, 2, None, 4], "g": ["a", None, "b", "b"]}, m=5, seed=1)
    >>> len(frames), int(frames[0].isna().sum().sum())
    (5, 0)
    """
    m = validate_integer("m", m, minimum=1, maximum=MAX_IMPUTATION_COUNT)
    rng, frame = make_random_generator(seed), EvaluationFrame(data, None)
    if not frame.n_rows:
        raise CmcError("the data have no rows")
    rows = np.arange(frame.n_rows)
    problem = _build_problem(frame, cluster, rows)
    sources = run_chains(problem, rows, np.ones(len(rows), dtype=bool), m, rng)
    if type(data).__module__.startswith("polars") and hasattr(data, "iter_columns"):
        return [
            data.with_columns([data[name].gather(sources[name][chain]) for name in sources])
            for chain in range(m)
        ]
    return fill_rows(frame, slice(None), sources, m, {})


def fill_rows(
    frame: EvaluationFrame,
    rows: Ints | slice,
    sources: Mapping[str, Ints],
    count: int,
    extra_values: Mapping[str, Floats],
) -> list[pd.DataFrame]:
    """Return `count` copies of `rows`, in which each column of `sources` is from those rows.

    Sources after the last row of the data index the column's `extra_values`.
    """
    original = frame.get_original_table().iloc[rows]
    tables = [original.copy(deep=False) for _ in range(count)]
    for name, by_chain in sources.items():
        series = frame.get_series(name)
        if name in extra_values:
            series = pd.concat([series, pd.Series(extra_values[name], dtype=series.dtype)])
        for table, indices in zip(tables, by_chain, strict=True):
            table[frame.keys[name]] = series.take(indices).set_axis(table.index)
    return tables


def _build_problem(frame: EvaluationFrame, cluster: Any, rows: Ints) -> ImputationProblem:
    groupings, grouping_names = [], set[str]()
    if cluster is not None:
        argument = ClusterArgument.from_value("cluster", cluster, frame)
        for variable in argument.variables:
            if variable.to_labels(frame).is_missing().any():
                raise CmcError(f"{variable.label} has missing labels; remove or label those rows")
        groupings = [RowGroups(g.name, g.codes, False) for g in argument.build_groups(frame, rows)]
        grouping_names.update(argument.node.iter_names() if argument.node else ())
    blocks, incomplete = [], {}
    for name in frame.keys:
        if name in grouping_names or (vector := _read_column(frame, name)) is None:
            continue
        if vector.is_missing().any():
            incomplete[name] = vector
            blocks.append(make_column_block(vector, name))
        elif vector.is_labelled and len(vector.find_used_levels()) > MAX_INDICATORS:
            # `sort_groupings` discards a row identifier.
            groupings.append(RowGroups(name, vector.values.astype(np.intp), False))
        elif not (vector.is_labelled and is_identifier(vector.values)):
            blocks.append(make_column_block(vector))
    groupings = sort_groupings(groupings, rows)
    columns = {name: describe_column(name, v, rows, groupings) for name, v in incomplete.items()}
    return ImputationProblem(columns, blocks, groupings)


def _read_column(frame: EvaluationFrame, name: str) -> Vector | None:
    """Read and validate column `name`; return None if it is complete and cannot be a predictor."""
    series = frame.get_series(name)
    try:
        vector = frame.get_column(name)
    except CmcError:
        if series.hasnans:
            raise
        return None
    validate_observed(name, vector.is_missing())
    if np.isinf(vector.values).any():
        raise CmcError(f"{name} has infinite values; correct them, or replace them with NaN")
    return vector
