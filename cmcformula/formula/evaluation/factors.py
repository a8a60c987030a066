"""R's factor constructors. `state` stores the fitted levels for prediction."""

from dataclasses import replace
from itertools import pairwise, product
from math import prod

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula.coding.level_order import build_order_error, has_meaningful_order
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.coding.vectors import (
    FALSE,
    NA,
    TRUE,
    Vector,
    broadcast_values,
    build_factor,
    make_constant,
    make_string,
)
from cmcformula.formula.evaluation.bases import TransformState, get_observed_values
from cmcformula.formula.evaluation.summaries import STATISTICS

_MAX_LEVELS = 1_000_000
_DEFAULT_DIGITS = make_constant(3)
_MEAN, _PERIOD, _SPACE = make_string("mean"), make_string("."), make_string(" ")


def make_factor(
    state: TransformState,
    x: Vector,
    levels: Vector | None = None,
    labels: Vector | None = None,
    exclude: Vector | None = NA,
    ordered: Vector | None = None,
) -> Vector:
    is_order_declared = levels is not None or has_meaningful_order(x)
    # New data reuse the stored order, so only the fitted data are checked.
    if ordered and ordered.to_bool("ordered") and not is_order_declared and "levels" not in state:
        raise build_order_error(None, x.find_used_levels())
    x = x.to_factor()
    if exclude is None or not exclude.is_missing().any():
        x, levels = _encode_missing_level(x), levels and _encode_missing_level(levels.to_factor())
    if exclude is not None and (excluded := set(exclude.to_strings())):
        x = x.recode_levels([level for level in x.levels if level not in excluded])
        if levels is not None:
            raise CmcError(
                "pass levels or exclude, not both; values outside the levels are missing"
            )
    if levels is None:
        x = x.match_levels(state.setdefault("levels", x.find_used_levels()), "it")
    elif len(set(strings := levels.to_strings())) < len(strings):
        raise CmcError("a level is given twice")
    else:
        x = x.recode_levels(strings)
    names = list(x.levels) if labels is None else labels.to_strings()
    if len(names) == 1 < len(x.levels):
        names = [f"{names[0]}{i + 1}" for i in range(len(x.levels))]
    if len(names) != len(x.levels):
        raise CmcError(f"there are {len(names)} labels for the {len(x.levels)} levels")
    is_ordered = x.kind == "ordered" if ordered is None else ordered.to_bool("ordered")
    result = build_factor(x.values, names, "ordered" if is_ordered else "factor")
    return replace(result, is_order_declared=is_order_declared)


def coerce_to_factor(state: TransformState, x: Vector) -> Vector:
    return x if x.kind in ("factor", "ordered") else make_factor(state, x)


def make_ordered(
    state: TransformState, x: Vector, levels: Vector | None = None, labels: Vector | None = None
) -> Vector:
    return make_factor(state, x, levels, labels, ordered=TRUE)


def relevel_factor(state: TransformState, x: Vector, ref: Vector) -> Vector:
    if x.kind == "ordered":
        raise CmcError("an ordered factor has no baseline; use factor(x, ordered = FALSE) first")
    is_factor, x = x.is_labelled, coerce_to_factor(state, x)
    if not ref.is_labelled:
        if not is_factor:
            raise CmcError("ref could be a level or its position; put the level in quotes")
        first = x.levels[ref.to_int("ref", 1, len(x.levels)) - 1]
    elif len(strings := ref.to_strings()) != 1 or (first := strings[0]) not in x.levels:
        raise CmcError(f"ref must be one of the levels {format_items(x.levels)}")
    levels = [first, *(level for level in x.levels if level != first)]
    is_order_declared = len(levels) == 2 or has_meaningful_order(x)
    return replace(x.recode_levels(levels), is_order_declared=is_order_declared)


def reorder_levels(
    state: TransformState, x: Vector, by: Vector, fun: Vector = _MEAN, *, na_rm: Vector = FALSE
) -> Vector:
    x = coerce_to_factor(state.setdefault("factor", {}), x)
    if "levels" not in state:
        if not (statistic := STATISTICS.get("".join(fun.to_strings()))):
            raise CmcError(f"FUN must be one of {', '.join(STATISTICS)}")
        codes, values = broadcast_values(x.values, by.to_numeric())
        if na_rm.to_bool("na.rm"):
            codes = np.where(np.isnan(values), np.nan, codes)
        groups = (values[codes == code] for code in range(len(x.levels)))
        scores = [statistic(group) if len(group) else np.nan for group in groups]
        state["levels"] = [x.levels[i] for i in np.argsort(scores, kind="stable")]
    return replace(x.recode_levels(state["levels"]), is_order_declared=True)


def get_levels(state: TransformState, x: Vector) -> Vector:
    names = coerce_to_factor(state, x).levels
    return build_factor(np.arange(len(names), dtype=float), names, "text")


def add_na_level(state: TransformState, x: Vector) -> Vector:
    return _encode_missing_level(coerce_to_factor(state, x))


def _encode_missing_level(x: Vector) -> Vector:
    if "NA" in x.find_used_levels() and x.is_missing().any():
        raise CmcError("there are both missing values and a level 'NA'; rename that level")
    codes = np.where(x.is_missing(), len(x.levels), x.values)
    return build_factor(codes, [*x.levels, "NA"], "ordered" if x.kind == "ordered" else "factor")


def paste_strings(x: Vector, *others: Vector, sep: Vector = _SPACE) -> Vector:
    parts = [_encode_missing_level(part.to_factor()) for part in (x, *others)]
    rows = np.column_stack(broadcast_values(*(part.values for part in parts))).astype(np.intp)
    combinations, codes = np.unique(rows, axis=0, return_inverse=True)
    separator = "".join(sep.to_strings())
    names = [
        separator.join(part.levels[code] for part, code in zip(parts, row, strict=True))
        for row in combinations.tolist()
    ]
    return build_factor(codes.reshape(-1).astype(float), names, "text")


def cross_factors(
    state: TransformState, x: Vector, *others: Vector, drop: Vector = FALSE, sep: Vector = _PERIOD
) -> Vector:
    parts = [coerce_to_factor(state.setdefault(i, {}), part) for i, part in enumerate((x, *others))]
    if prod(len(part.levels) or 1 for part in parts) > _MAX_LEVELS:
        raise CmcError(f"there are more than {_MAX_LEVELS:,} combinations of levels")
    codes, stride = np.zeros(1), 1
    for part, values in zip(parts, broadcast_values(*(part.values for part in parts)), strict=True):
        codes, stride = codes + stride * values, stride * len(part.levels)
    separator = "".join(sep.to_strings())
    combinations = product(*(part.levels for part in reversed(parts)))
    names = [separator.join(reversed(combination)) for combination in combinations]
    if len(set(names)) < len(names):
        raise CmcError("different combinations get the same name; choose another sep=")
    crossed = Vector(codes, "factor", tuple(names))
    return make_factor(state, crossed) if drop.to_bool("drop") else crossed


def cut_intervals(
    state: TransformState,
    x: Vector,
    breaks: Vector,
    labels: Vector | None = None,
    include_lowest: Vector = FALSE,
    right: Vector = TRUE,
    dig_lab: Vector = _DEFAULT_DIGITS,
    ordered_result: Vector = FALSE,
) -> Vector:
    if not state:
        state["breaks"] = _compute_breaks(x, breaks)
    edges, values = state["breaks"], x.to_numeric()
    closed_right, include_end = right.to_bool("right"), include_lowest.to_bool("include.lowest")
    codes = np.searchsorted(edges, values, "left" if closed_right else "right").astype(float) - 1
    if include_end:
        codes[values == edges[0]], codes[values == edges[-1]] = 0, len(edges) - 2
    codes[(codes < 0) | (codes > len(edges) - 2)] = np.nan
    if labels is None:
        digits = dig_lab.to_int("dig.lab", 1, 17)
        names = _format_intervals(edges, digits, closed_right, include_end)
    elif labels.kind == "logical" and not labels.to_bool("labels"):
        return Vector(codes + 1)
    elif len(names := labels.to_strings()) != len(edges) - 1:
        raise CmcError(f"there are {len(names)} labels for the {len(edges) - 1} intervals")
    is_ordered = ordered_result.to_bool("ordered_result")
    intervals = build_factor(codes, names, "ordered" if is_ordered else "factor")
    return replace(intervals, is_order_declared=True)


def _compute_breaks(x: Vector, breaks: Vector) -> np.ndarray:
    if len(breaks.values) == 1:
        count, values = breaks.to_int("the number of intervals", 2, 10_000), get_observed_values(x)
        edges = np.linspace(values.min(), values.max(), count + 1)
        edges[[0, -1]] += np.ptp(values) / 1000 * np.array([-1, 1])
    else:
        edges = np.sort(breaks.to_numeric())
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise CmcError("the breaks must be two or more different numbers")
    return edges


def _format_intervals(
    edges: np.ndarray, digits: int, closed_right: bool, include_end: bool
) -> list[str]:
    for precision in range(digits, 18):
        ends = [f"{edge + 0:.{precision}g}" for edge in edges]
        if len(set(ends)) == len(ends):
            break
    # R pads Inf to the width of -Inf if both occur.
    infinite = {"inf": " Inf" if "-inf" in ends else "Inf", "-inf": "-Inf"}
    ends = [infinite.get(end, end) for end in ends]
    names = [f"({a},{b}]" if closed_right else f"[{a},{b})" for a, b in pairwise(ends)]
    if include_end:
        outermost = 0 if closed_right else -1
        names[outermost] = f"[{names[outermost][1:-1]}]"
    return names
