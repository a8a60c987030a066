"""Checks that the frames in a list, and their designs, are imputations of the same rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.text_checks import format_items, format_row_count
from cmcformula.formula.design.model_design import Design
from cmcformula.formula.evaluation.data import is_table, to_dataframe

# Cohen's kappa below which a column agrees between two frames no better than after a shuffle.
_MIN_AGREEMENT = 0.2
_FIXED_REMEDY = "restore the missing values in every frame, which drops those rows"


def read_frames(data: Sequence[Any]) -> list[pd.DataFrame]:
    """Convert `data` to DataFrames with the same index and the same columns in the same order."""
    if len(data) < 2:
        raise CmcError(
            "data is a list of 1 frame, and pooling needs 2 or more imputations; to analyse one "
            "frame as complete data, pass data[0]"
        )
    if invalid := [index for index, item in enumerate(data) if not is_table(item)]:
        name = type(data[invalid[0]]).__name__
        raise CmcError(f"data[{invalid[0]}] must be a completed frame like the others, not {name}")
    first, *others = frames = [to_dataframe(item) for item in data]
    for index, frame in enumerate(others, 1):
        if cause := next(_iterate_frame_differences(first, frame), None):
            raise CmcError(f"data[0] and data[{index}] {cause}")
        frames[index] = frame if frame.columns.equals(first.columns) else frame[first.columns]
    return frames


def _iterate_frame_differences(first: pd.DataFrame, other: pd.DataFrame) -> Iterator[str]:
    if len(first) != len(other):
        yield (
            f"have {len(first):,} and {len(other):,} rows; each frame must be a completed version "
            "of the same rows. To combine parts of one data set, use pandas.concat"
        )
    if names := first.columns.symmetric_difference(other.columns, sort=False).tolist():
        listing = format_items(list(map(str, names)))
        yield f"have different columns: only one has {listing}; give every frame the same columns"
    if not first.index.equals(other.index):
        yield (
            "have different indexes; sort the rows of every frame in the same order, and then "
            "use reset_index(drop=True) if the labels still differ"
        )
    agreements = (_compute_agreement(first[n], other[n]) for n in first if first[n].ndim == 1)
    known = (agreement for agreement in agreements if not np.isnan(agreement))
    if next(known, 1) < _MIN_AGREEMENT and all(agreement < _MIN_AGREEMENT for agreement in known):
        yield (
            "agree row by row in no column, so they are not imputations of the same rows; sort "
            "the rows of every frame in the same order"
        )


def _compute_agreement(first: pd.Series, other: pd.Series) -> float:
    """Compute Cohen's kappa; NaN for a constant column or unhashable values."""
    if first.equals(other):
        return 1.0 if not first.iloc[1:].array.equals(first.iloc[:-1].array) else np.nan
    try:
        codes, values = pd.factorize(
            np.r_[first.to_numpy(), other.to_numpy()], use_na_sentinel=False
        )
    except TypeError:
        return np.nan
    left, right = codes.reshape(2, -1)
    counts = [np.bincount(part, minlength=len(values)) for part in (left, right)]
    chance = float(counts[0] @ counts[1]) / len(left) ** 2
    return float((np.mean(left == right) - chance) / (1 - chance)) if chance < 1 else np.nan


def validate_designs(designs: Sequence[Design]) -> None:
    """Raise CmcError unless `designs` differ only in predictors, offsets and the response."""
    for index, design in enumerate(designs[1:], 1):
        if cause := next(_iterate_design_differences(designs[0], design), None):
            raise CmcError(f"data[0] and data[{index}] {cause}")


def _iterate_design_differences(first: Design, other: Design) -> Iterator[str]:
    if not np.array_equal(first.positions, other.positions):
        count = len(np.setxor1d(first.positions, other.positions))
        subsets = [np.arange(d.n_input_rows)[d._source.subset_indexer] for d in (first, other)]
        if not np.array_equal(subsets[0], subsets[1]):
            yield (
                f"differ in subset ({first.arguments.get('subset')}) in {format_row_count(count)}; "
                "pooling needs the same rows, so define subset by columns that were not imputed"
            )
        causes = " and ".join(d._dropped.causes if d.n_dropped else "none" for d in (first, other))
        yield (
            f"have different incomplete rows ({causes}); complete those values in every frame, "
            "or leave them missing in every frame"
        )
    if first.formula != other.formula:
        labels = {term.label for term in first.terms} ^ {term.label for term in other.terms}
        yield f"expand '.' differently, since {format_items(sorted(labels))} is constant in one"
    for (label, left), (_, right) in zip(_list_levels(first), _list_levels(other), strict=True):
        if left != right:
            yield f"have different levels of {label}: {_describe_levels(left, right)}"
    if names := [*{*first.spec.fixed.names} ^ {*other.spec.fixed.names}]:
        yield (
            f"give different model columns ({format_items(sorted(names))}); give each column the "
            "same dtype in every frame"
        )
    for (label, left), (_, right) in zip(_list_fixed(first), _list_fixed(other), strict=True):
        if not np.array_equal(left, right):
            yield f"differ in {label}, which must be the same in every frame; {_FIXED_REMEDY}"


def _list_levels(design: Design) -> list[tuple[str, tuple[str, ...]]]:
    variables = (pair for columns in design.spec.column_specs for pair in columns.variables.items())
    levels = [(label, variable.vector.levels) for label, variable in variables]
    return [(design.response_label, design.response_levels or ()), *levels]


def _describe_levels(left: Sequence[str], right: Sequence[str]) -> str:
    if not (left and right):
        return "it is a factor in only one; give it the same dtype in every frame"
    if unmatched := sorted(set(left) ^ set(right)):
        return (
            f"{format_items(unmatched)} occurs in only one; correct the label, or merge the level "
            "with another"
        )
    return "their order differs; give it the same dtype in every frame"


def _list_fixed(design: Design) -> list[tuple[str, Any]]:
    """List the labels and values of the per-row data that must not be imputed."""
    weights = {"weights": design.weights, "survey_weights": design.survey_weights}
    fixed: list[tuple[str, Any]] = list(weights.items())
    partitions = [design.strata, *design.clusters, *(r.grouping.groups for r in design.spec.random)]
    for groups in filter(None, partitions):
        fixed += [(groups.name, groups.levels), (groups.name, groups.codes)]
    fixed.append(("survey_strata", design.survey_strata and design.survey_strata.codes))
    is_survival = design.response_kind == "survival"
    return fixed + [(design.response_label, design.response)] * is_survival
