"""Contrast coding matrices for factors, with R's names."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from formulaic.transforms import contrasts as codings

from cmcformula.errors import CmcError, suggest_spelling
from cmcformula.formula.coding.levels import format_level
from cmcformula.formula.coding.polynomials import OrthogonalPolynomials
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.parsing.syntax import Node, parse_expression
from cmcformula.numerics.linalg import Floats, find_independent_columns

_CODINGS = {
    "treatment": codings.TreatmentContrasts,
    "sas": codings.SASContrasts,
    "sum": codings.SumContrasts,
    "helmert": codings.HelmertContrasts,
    "sdif": codings.DiffContrasts,
}
CONTRAST_NAMES = (*_CODINGS, "poly")


@dataclass(frozen=True, eq=False)
class Contrast:
    name: str = "treatment"
    base: str | int | None = None  # a level, or its 1-based index
    is_numbered: bool = False  # columns are named by level number, as when R is given a function
    table: pd.DataFrame | None = None  # a user-defined coding matrix

    def build_coding(self, label: str, levels: Sequence[str]) -> tuple[Floats, list[str]]:
        """Return the coding matrix (one row per level) and the suffixes of the column names."""
        if self.table is not None:
            return _build_user_coding(self.table, label, levels)
        if self.name == "poly":
            scores, degrees = np.arange(len(levels), dtype=float), range(1, len(levels))
            basis = OrthogonalPolynomials.from_values(scores, len(degrees)).evaluate_basis(scores)
            return basis, [{1: ".L", 2: ".Q", 3: ".C"}.get(j, f"^{j}") for j in degrees]
        numbers = [str(i + 1) for i in range(len(levels))]
        names = numbers if self.is_numbered or self.name in ("sum", "helmert") else list(levels)
        options = {} if self.base is None else {"base": names[self._find_base_index(label, levels)]}
        table = _CODINGS[self.name](**options).get_coding_matrix(names)
        if self.name == "sdif":
            return table.to_numpy(float), [f"{b}-{a}" for a, b in pairwise(names)]
        suffixes = numbers[:-1] if self.name == "helmert" else list(table.columns)
        return table.to_numpy(float), suffixes

    def _find_base_index(self, label: str, levels: Sequence[str]) -> int:
        if isinstance(self.base, int) and 1 <= self.base <= len(levels):
            return self.base - 1
        if self.base not in levels:
            raise CmcError(
                f"{label} has no level {self.base!r}; choose from {format_items(levels)}"
            )
        return levels.index(self.base)


TREATMENT, POLYNOMIAL = Contrast(), Contrast("poly")


def _build_user_coding(
    table: pd.DataFrame, label: str, levels: Sequence[str]
) -> tuple[Floats, list[str]]:
    if not isinstance(table.index, pd.RangeIndex):
        table = table.rename(index=format_level)
        if set(table.index) != set(levels):
            raise CmcError(f"the rows of the contrasts for {label} must be {format_items(levels)}")
        table = table.loc[list(levels)]
    values, k = table.to_numpy(), len(levels)
    if values.shape != (k, k - 1) or not find_independent_columns(np.c_[np.ones(k), values]).all():
        raise CmcError(
            f"{label} has {k} levels, so its contrasts need {k} rows and {k - 1} columns that are "
            "independent of each other and of the constant"
        )
    unnamed = isinstance(table.columns, pd.RangeIndex)
    return values, [str(name + 1 if unnamed else name) for name in table.columns]


def read_contrast_option(label: str, option: object) -> Contrast:
    """Parse an entry of contrasts=: a name such as "contr.sum", or a matrix."""
    if isinstance(option, str):
        return read_contrast_node(parse_expression(option))
    try:
        table = pd.DataFrame(option, dtype=float, copy=True)
        np.asarray_chkfinite(table)
    except TypeError, ValueError, OverflowError:
        raise CmcError(
            f"the contrasts for {label} must be a name such as 'contr.sum' or a matrix of numbers"
        ) from None
    return Contrast(table=table)


def read_contrast_node(node: Node, base: Node | None = None, in_formula: bool = False) -> Contrast:
    """Parse a contrast such as contr.sum, sum, contr.treatment(3, base = 2) or Treatment("b")."""
    raw_name = node.value if node.kind in ("name", "string", "call") else node.text
    name = raw_name.removeprefix("contr.").lower()
    name = "sdif" if name == "diff" else name
    if name not in CONTRAST_NAMES:
        known = [f"contr.{name}".replace("sas", "SAS") for name in CONTRAST_NAMES]
        hint = suggest_spelling(raw_name, known) or f"; choose from {format_items(known, 6)}"
        raise CmcError(f"unknown contrasts {raw_name!r}{hint}")
    is_r_function = raw_name.startswith("contr.") and node.kind != "string"
    for index, (tag, operand) in enumerate(node.arguments):
        if is_r_function and operand.kind == "number" and tag in ("", "n") and index == 0:
            continue
        if tag not in ("", "base", "reference"):
            raise CmcError(f"{raw_name} has no argument {tag!r}; pass a matrix in contrasts=")
        base = operand
    if base is None:
        return Contrast(name, is_numbered=is_r_function and (in_formula or bool(node.operands)))
    if name != "treatment" or base.kind not in ("string", "number"):
        raise CmcError("only treatment contrasts take a base: a level in quotes, or its number")
    # In R a numeric base is a 1-based index, whereas in Treatment(2) it is the level's label.
    if base.kind == "number" and raw_name != "Treatment" and base.value.is_integer():
        return Contrast(name, int(base.value), is_numbered=True)
    return Contrast(name, base.value if base.kind == "string" else base.text)
