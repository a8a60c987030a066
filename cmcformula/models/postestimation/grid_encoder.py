"""Encodes the synthetic rows on which effects and marginal means are evaluated."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError, CmcWarning, suggest_name
from cmcformula.formula import NewData
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.design.reference_grid import (
    DataColumn,
    collect_data_columns,
    find_input_columns,
)
from cmcformula.formula.evaluation.rows import RowArgument
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.outcomes import MeanOutcome
from cmcformula.likelihoods.layout import format_names
from cmcformula.numerics.linalg import Floats

# The float-coded values of each column of a Cartesian product.
type Grid = dict[str, Floats]


class GridEncoder:
    """The columns that a model's fixed terms and offsets read, and their values in `at`.

    An offset that was given as an array is *detached*: it becomes a column named "exposure" or
    "offset". If `detaches_exposures`, so is every exposure whose data columns are not in `at`.

    Attributes
    ----------
    term_columns : list of tuple of str
        The data columns of each term.
    offset_columns : tuple of str
    chosen_values : Grid
        The argument `at`, coded.
    unit_exposures : dict
        For each detached exposure, the value at which its offset is 0.
    """

    def __init__(self, model: Fitted, at: Any, detaches_exposures: bool) -> None:
        design, spec = model.design, model.design.spec.drop_grouping_terms()
        self._model, at = model, _validate_mapping(at)
        self.term_columns = [
            tuple(dict.fromkeys(c for n in term.nodes for c in find_input_columns(spec.frame, n)))
            for term in design.terms
        ]
        pairs = zip(design.terms, self.term_columns, strict=True)
        if constant := [term.label for term, names in pairs if not names]:
            raise CmcError(
                f"{format_names(constant)} uses no column of the data, so it cannot be varied or "
                "fixed; add it to data as a column and refit"
            )
        self.unit_exposures: dict[str, float] = {}
        self._is_logged: dict[str, bool] = {}
        attached, detached = [], []
        for offset in spec.offsets:
            names = spec.frame.find_columns(offset.node) if offset.node else ()
            is_held = detaches_exposures and at.keys().isdisjoint(names)
            is_held = is_held and self._is_exposure(offset, names)
            if offset.node and not is_held:
                attached.append(offset)
            else:
                detached.append((offset, is_held))
        self._spec = replace(spec, offsets=tuple(attached))
        columns = collect_data_columns(design, model.obs.weights)
        self.columns = {name: columns[name] for name in self._spec.data_columns}
        for offset, is_held in detached:
            self._detach_offset(offset, is_held)
        names = [
            c for offset in attached if offset.node for c in spec.frame.find_columns(offset.node)
        ]
        self.offset_columns = tuple(dict.fromkeys([*names, *self._is_logged]))
        self.chosen_values = {name: self._encode_values(name, at[name]) for name in at}

    def _is_exposure(self, offset: RowArgument, names: Sequence[str]) -> bool:
        """Return whether `offset` is a logarithm, or scales a rate independently of the terms."""
        outcome = self._model.likelihood.make_fold_scorer().outcome
        is_rate = isinstance(outcome, MeanOutcome) and outcome.link.name in ("log", "cloglog")
        is_in_term = any(name in columns for columns in self.term_columns for name in names)
        return _parse_offset(offset)[1] or (is_rate and not is_in_term)

    def _detach_offset(self, offset: RowArgument, is_held: bool) -> None:
        (name, is_logged), design, weights = (
            _parse_offset(offset),
            self._model.design,
            self._model.obs.weights,
        )
        while name in self.columns:
            name += " (offset)"
        frames = (each.spec.frame for each in design.imputations or (design,))
        rows = design.positions[weights > 0]
        values = np.mean([offset.to_numeric(frame)[rows] for frame in frames], axis=0)
        vector = Vector(np.exp(values) if is_logged else values)
        self.columns[name] = DataColumn(name, vector, weights[weights > 0], False, is_offset=True)
        self._is_logged[name] = is_logged
        if is_held:
            self.unit_exposures[name] = float(is_logged)

    def validate_name(self, name: Any, argument: str) -> str:
        """Return `name` if it is one of `columns`; otherwise raise a CmcError about `argument`."""
        if name not in self.columns:
            listing = f"; its columns are {format_names(self.columns)}" * bool(self.columns)
            raise CmcError(
                f"{argument} names {name!r}, which no fixed term or offset of the model uses"
                + (suggest_name(str(name), self.columns) or listing)
            )
        return str(name)

    def _encode_values(self, name: str, values: Any) -> Floats:
        column = self.columns[self.validate_name(name, "at")]
        values = list(values) if pd.api.types.is_list_like(values) else [values]
        if not values or any(map(pd.api.types.is_list_like, values)) or pd.isna(values).any():
            raise CmcError(f"at[{name!r}] must be a value or a list of values, with none missing")
        if name in self._is_logged:
            codes = pd.to_numeric(np.array(values, object), errors="coerce").astype(float)
        else:
            vector = self._spec.read_new_frame({name: values}).get_column(name)
            if column.vector.is_labelled:
                vector = vector.to_factor().recode_levels(column.vector.levels)
            codes = (
                vector.to_numeric()
                if vector.is_labelled > column.vector.is_labelled
                else vector.values
            )
        if column.is_categorical and not np.isin(codes, column.distinct_values).all():
            levels = format_names(map(repr, column.decode_values(column.distinct_values).tolist()))
            raise CmcError(f"at[{name!r}] must be among the fitted levels {levels}, not {values!r}")
        is_positive = self._is_logged.get(name, False)
        if not np.isfinite(codes).all() or (is_positive and codes.min() <= 0):
            raise CmcError(
                f"at[{name!r}] must be finite{' and positive' * is_positive}, not {values!r}"
            )
        return pd.unique(codes)

    def decode_values(self, values: Mapping[str, float]) -> dict[str, Any]:
        """Convert one coded value for each column to the data's type."""
        decoded = {k: self.columns[k].decode_values(np.array([v])) for k, v in values.items()}
        return {name: index.tolist()[0] for name, index in decoded.items()}

    def build_rows(self, reference: Mapping[str, float], grids: Sequence[Grid]) -> NewData:
        """Encode the `reference` row, then the rows of each grid, with its last column fastest."""
        sizes = [count_grid_rows(grid) for grid in grids]
        index, start = pd.RangeIndex(1 + sum(sizes)), 1
        table = {name: np.full(len(index), value) for name, value in reference.items()}
        for grid, size in zip(grids, sizes, strict=True):
            for name, values in zip(grid, np.meshgrid(*grid.values(), indexing="ij"), strict=True):
                table[name][start : start + size] = values.ravel()
            start += size
        offset = sum(
            (np.log if log else np.positive)(table.pop(k)) for k, log in self._is_logged.items()
        )
        data = {name: self.columns[name].build_new_column(values) for name, values in table.items()}
        # A term may be undefined at a grid point. That is a gap in the result, so do not warn.
        with warnings.catch_warnings(action="ignore", category=CmcWarning):
            rows = self._spec.encode_new_data(data or pd.DataFrame(index=index), unseen="nan")
        return rows._replace(offset=rows.offset + offset)


def count_grid_rows(grid: Grid) -> int:
    return prod(map(len, grid.values()))


def _validate_mapping(at: Any) -> dict[str, Any]:
    if not (at is None or isinstance(at, Mapping)):
        raise CmcError(f"at must be a dict such as {{'age': [40, 60]}}, not {type(at).__name__}")
    return dict(at or {})


def _parse_offset(offset: RowArgument) -> tuple[str, bool]:
    """Return the name of the quantity in `offset`, and whether the offset is its logarithm."""
    if (node := offset.node) is None:
        return ("exposure", True) if offset.is_log_exposure else ("offset", False)
    node = (node.operands[0] if node.is_call("offset") else node).strip_parentheses()
    if is_logged := node.is_call("log") and len(node.operands) == 1:
        node = node.operands[0]
    return (node.value if node.kind == "name" else node.text), is_logged
