"""Detects expressions whose value in a row depends on other rows, and so is invalid for new data.

Built-in column statistics store their fitted parameters. A user-defined function
cannot, so it is probed: a row-wise function returns the same value for a row in any subset of the
rows. A mismatch proves dependence; agreement on every probe is evidence of its absence.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.vectors import Vector, unify_levels
from cmcformula.formula.evaluation.data import has_same_values
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.rows import Positions
from cmcformula.formula.parsing.syntax import Node

_SINGLE_ROW_PROBE_COUNT = 5
# Allows for single-precision arithmetic whose rounding depends on the number of rows.
_RELATIVE_TOLERANCE = 1e-6


def validate_row_independence(frame: EvaluationFrame, nodes: Iterable[Node]) -> None:
    """Raise if evaluating one of `nodes` on new data would read other rows.

    `frame` holds the new data, or the fitted data before saving, as a saved model has no rows.
    """
    for node in nodes:
        if _may_read_other_rows(frame.fitted or frame, node) and _reads_other_rows(frame, node):
            raise CmcError(
                f"{node.text} cannot be computed for new data: its value in a row depends on the "
                "other rows, on the row's position or on random numbers. Refit with scale(), "
                "center(), rank(), mean() or quantile(), which store the fitted values; or pass "
                "the statistics to your function as constants; or make the term a column of the "
                "data"
            )


def _reads_other_rows(frame: EvaluationFrame, node: Node) -> bool:
    """Probe `node` on the fitted rows, with a cache, and then on any new rows."""
    if (fitted := frame.fitted) is None:
        if node.text not in frame.row_dependence:
            frame.row_dependence[node.text] = _has_subset_mismatch(frame, node)
        return frame.row_dependence[node.text]
    return not _repeats_fitted_rows(frame, fitted, node) and (
        _reads_other_rows(fitted, node)
        or _has_subset_mismatch(frame, node)
        or _has_append_mismatch(frame, fitted, node)
    )


def _may_read_other_rows(fitted: EvaluationFrame, node: Node) -> bool:
    for part in node.walk_tree():
        if part.kind in ("call", "name") and part.value in fitted.functions:
            value = fitted.functions[part.value]
            if callable(value) or fitted.is_per_row(value):
                return True
        if (part.is_call("rev") or part.is_call("c")) and fitted.find_columns(part):
            return True
        if part.kind == "infix" and "%in%" in part.tags:
            lookup_tables = part.operands[part.tags.index("%in%") + 1 :]
            if any(map(fitted.find_columns, lookup_tables)):
                return True
    return False


def _repeats_fitted_rows(frame: EvaluationFrame, fitted: EvaluationFrame, node: Node) -> bool:
    """Return whether `frame` repeats the fitted rows and reproduces the fitted value of `node`."""
    if frame.n_rows != fitted.n_rows:
        return False
    if names := fitted.find_columns(node):
        is_repeat = all(has_same_values(frame.get_column(n), fitted.get_column(n)) for n in names)
    else:
        is_repeat = frame.table.equals(fitted.get_original_table())
    return is_repeat and not _is_mismatch(frame.evaluate_node(node), fitted.evaluate_node(node))


def _has_subset_mismatch(frame: EvaluationFrame, node: Node) -> bool:
    if frame.n_rows < 2:
        return False
    fitted, expected = frame.fitted or frame, frame.evaluate_node(node)
    if len(expected.values) != frame.n_rows:
        return False
    columns = {name: frame.get_column(name) for name in fitted.find_columns(node)}
    for rows in _choose_probes([*columns.values(), expected], frame.n_rows):
        subset = {name: column.take_rows(rows) for name, column in columns.items()}
        actual = _evaluate_probe(fitted, node, subset, len(rows))
        if actual is not None and _is_mismatch(actual, expected.take_rows(rows)):
            return True
    return False


def _has_append_mismatch(frame: EvaluationFrame, fitted: EvaluationFrame, node: Node) -> bool:
    """Detect a dependence that only new values trigger, such as imputing a missing value."""
    if not (fitted.n_rows and frame.n_rows):
        return False
    columns = {}
    for name in fitted.find_columns(node):
        old, new = fitted.get_column(name), frame.get_column(name)
        if old.levels != new.levels:
            old, new = unify_levels([old, new])
        columns[name] = replace(old, values=np.concatenate([old.values, new.values]))
    combined = _evaluate_probe(fitted, node, columns, fitted.n_rows + frame.n_rows)
    new_rows = slice(fitted.n_rows, None)
    return bool(combined and _is_mismatch(frame.evaluate_node(node), combined.take_rows(new_rows)))


def _choose_probes(vectors: Iterable[Vector], row_count: int) -> Iterator[Positions]:
    """Yield single rows (random, extreme, missing), a permutation, and random and sorted halves."""
    shuffled = np.random.default_rng(0).permutation(row_count)
    columns = [vector.values.reshape(row_count, -1)[:, 0] for vector in vectors]
    single_rows = set(shuffled[:_SINGLE_ROW_PROBE_COUNT].tolist())
    for values in columns:
        is_missing = np.isnan(values)
        single_rows.add(int(is_missing.argmax()))
        if not is_missing.all():
            single_rows.update((int(np.nanargmin(values)), int(np.nanargmax(values))))
    yield from (np.array([row]) for row in sorted(single_rows))
    yield shuffled
    for order in (shuffled, np.argsort(columns[0], kind="stable")):
        yield from np.array_split(order, 2)


def _evaluate_probe(
    fitted: EvaluationFrame, node: Node, columns: Mapping[str, Vector], row_count: int
) -> Vector | None:
    """Evaluate `node` on `columns`; return None on failure, which is inconclusive."""
    probe = fitted.bind_new_data(pd.DataFrame(index=range(row_count)))
    probe.set_columns(columns)
    with warnings.catch_warnings(action="ignore"), suppress(CmcError):
        return probe.get_variable(node)
    return None


def _is_mismatch(actual: Vector, expected: Vector) -> bool:
    """Return whether values or column names differ. The caller reports shape mismatches."""
    if actual.values.shape != expected.values.shape:
        return False
    if actual.is_labelled or expected.is_labelled:
        return not has_same_values(actual, expected)
    magnitudes = np.abs(expected.values[np.isfinite(expected.values)])
    absolute_tolerance = _RELATIVE_TOLERANCE * np.median(magnitudes) if magnitudes.size else 0
    return actual.names != expected.names or not np.allclose(
        actual.values, expected.values, _RELATIVE_TOLERANCE, absolute_tolerance, equal_nan=True
    )
