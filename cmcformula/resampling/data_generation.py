"""The data-generating process of a simulation: its design, true means and active terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import MAX_COUNT, is_number, validate_integer
from cmcformula.errors import CmcError, suggest_name
from cmcformula.formula import Design, ModelMatrix, build_design
from cmcformula.formula.evaluation.data import to_dataframe
from cmcformula.formula.parsing.syntax import parse_formula
from cmcformula.likelihoods.interfaces.simulator import Simulator
from cmcformula.likelihoods.rows import Rows
from cmcformula.numerics.linalg import Floats, compute_r_factor, find_independent_columns
from cmcformula.space import Constraints, ModelSpace, build_space

_INTERCEPT = "(Intercept)"
_RESPONSE = ".simulated"


def draw_normal_predictors(n: Any, p: Any, rho: float, rng: np.random.Generator) -> Floats:
    """Draw `n` rows of standard normal x1, ..., xp, with correlation rho^|i - j|."""
    n = validate_integer("the design's n", n, minimum=2, maximum=MAX_COUNT)
    p = validate_integer("the design's p", p, minimum=1, maximum=MAX_COUNT)
    if not (is_number(rho) and -1 < rho < 1):
        raise CmcError(f"rho must be a number strictly between -1 and 1, not {rho!r}")
    x = rng.standard_normal((p, n))
    for j in range(1, p if rho else 0):
        x[j] = rho * x[j - 1] + np.sqrt(1 - rho**2) * x[j]
    return x.T


@dataclass(frozen=True)
class DataGeneratingProcess:
    """A design's column blocks `x`, with the true `means` and the true model's units and size.

    `active` and `inactive` exclude hidden units, so they count terms and polynomial degrees.
    """

    x: Floats
    space: ModelSpace
    means: Rows
    active: frozenset[int]
    inactive: frozenset[int]
    size: int


@dataclass(frozen=True)
class Scenario:
    """Builds a DataGeneratingProcess from predictors. `options` are passed to `build_design`."""

    formula: str
    coef: Any
    intercept: float | None
    simulator: Simulator
    constraints: Constraints
    options: Mapping[str, Any]

    def build_process(self, predictors: Any) -> DataGeneratingProcess:
        design = self._build_design(predictors)
        matrix, blocks = design.build_matrix(), design.build_blocks()
        coef = self._resolve_coefficients(design, matrix)
        space = build_space(design, blocks, self.constraints)
        active = frozenset[int]()
        for term in set(matrix.assign[coef != 0].tolist()) - {-1}:
            # A nonzero coefficient of a polynomial makes its lower degrees active too.
            units = [unit for unit, unit_term in enumerate(space.term_index) if unit_term == term]
            active = active.union(units[: np.flatnonzero(coef[matrix.assign == term])[-1] + 1])
        active |= {linear for linear, curve in space.curves if curve in active}
        true_model = design.select_terms(space.get_labels(sorted(active))).build_matrix().values
        means = self.simulator.compute_true_means(design, matrix.values @ coef + design.offset)
        rank = find_independent_columns(compute_r_factor([true_model], means.weights)).sum()
        inactive = frozenset(u for u, term in enumerate(space.term_index) if term >= 0) - active
        size = int(rank) - design.intercept
        return DataGeneratingProcess(blocks.values, space, means, active, inactive, size)

    def _build_design(self, predictors: Any) -> Design:
        if isinstance(predictors, np.ndarray) and predictors.ndim == 2:
            names = [f"x{j + 1}" for j in range(predictors.shape[1])]
            predictors = pd.DataFrame(predictors, columns=names)
        elif isinstance(predictors, np.ndarray | Sequence | Number | None):
            raise CmcError(
                "design must be (n, p), a DataFrame, a two-dimensional numpy array, or a function "
                f"that returns one of the last two, not this {type(predictors).__name__}"
            )
        data = to_dataframe(predictors)
        left, right = parse_formula(self.formula)
        if left is not None and all(name in data for name in left.iter_names()):
            return build_design(self.formula, data, **self.options)
        # The response is drawn later, so use a column of zeros as a placeholder.
        data = pd.concat([data, pd.Series(0.0, data.index, name=_RESPONSE)], axis=1)
        return build_design(f"{_RESPONSE} ~ {right.text}", data, **self.options)

    def _resolve_coefficients(self, design: Design, matrix: ModelMatrix) -> Floats:
        values, names = self.coef, matrix.names
        columns = names[design.intercept :]
        if not isinstance(values, dict):
            if len(values) != len(columns):
                raise CmcError(
                    f"coef has {len(values)} values for the {len(columns)} columns besides the "
                    f"intercept ({', '.join(columns[:6])}{', ...' * (len(columns) > 6)}); pass "
                    "one per column, or a dict of the nonzero coefficients"
                )
            values = dict(zip(columns, values, strict=True))
        if self.intercept is not None:
            if _INTERCEPT in values:
                raise CmcError(
                    "the intercept is specified twice, in coef and as intercept=; remove one"
                )
            values = values | {_INTERCEPT: self.intercept}
        indices = _index_lower_degrees(design, matrix) | {name: j for j, name in enumerate(names)}
        coef = np.zeros(len(names))
        for name, value in values.items():
            if name not in indices:
                hint = suggest_name(str(name), names) or f"; its first are {', '.join(names[:8])}"
                raise CmcError(f"the model matrix has no column {name!r}{hint}")
            if not is_number(value):
                raise CmcError(f"the coefficient of {name} must be a finite number, not {value!r}")
            coef[indices[name]] = value
        return coef


def _index_lower_degrees(design: Design, matrix: ModelMatrix) -> dict[str, int]:
    """Map the column names of each lower-degree polynomial to column indices in `matrix`."""
    indices: dict[str, int] = {}
    for term_index, term in enumerate(design.terms):
        for degree in range(1, term.degree or 0):
            reduced = design.select_terms([term.format_at_degree(degree)])
            names = reduced.build_matrix().names[design.intercept :]
            indices.update(zip(names, np.flatnonzero(matrix.assign == term_index), strict=False))
    return indices


def read_coefficients(coef: Any) -> dict[str, Any] | list[Any]:
    """Copy `coef` to a dict keyed by column name, or to a list in column order."""
    if isinstance(coef, pd.Series) and not pd.api.types.is_integer_dtype(coef.index):
        # A fit's aliased coefficients are NaN, and contribute 0 to its linear predictor.
        return coef.fillna(0).to_dict()
    if isinstance(coef, Mapping):
        return dict(coef)
    if not (isinstance(coef, list | tuple) or np.ndim(coef) == 1):
        raise CmcError(f"coef must be a list of numbers or a dict of them by column, not {coef!r}")
    return list(coef)
