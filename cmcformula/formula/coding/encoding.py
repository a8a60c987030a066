"""Encodes terms as model matrix columns.

A term with numeric variables N and factors F spans one *block* (N, G) for each subset G of F, in
which the factors of G are coded by contrasts; the constant is the block with N and G empty. A model
spans all blocks of its terms, so its column space is independent of the reference levels.

R codes a factor by contrasts if an earlier term contains the term's other variables, and otherwise
by one indicator per level. That can omit a block: x:z contains x, but does not span it. The model
matrix follows R if R omits no block, and otherwise uses contrasts only where the margin is spanned.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.formula.coding.contrasts import POLYNOMIAL, TREATMENT
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.parsing.terms import Term
from cmcformula.numerics.linalg import Floats

MAX_COLUMNS = 100_000
MAX_BYTES = 8 * 2**30

type RowIndexer = NDArray[np.intp] | slice
# The (variable label, is contrast-coded) pairs of a column block.
BlockSpec = Sequence[tuple[str, bool]]


class ModelMatrix(NamedTuple):
    """R's model matrix; `assign` is the term index of each column, -1 for the intercept."""

    values: Floats
    names: tuple[str, ...]
    assign: NDArray[np.intp]


class ColumnBlock(NamedTuple):
    """A range of columns, and the indices of all terms that span them."""

    columns: range
    terms: tuple[int, ...]


class BlockMatrix(NamedTuple):
    """Columns in blocks; any set of terms spans the intercept and the blocks of those terms."""

    values: Floats
    blocks: tuple[ColumnBlock, ...]


@dataclass(frozen=True, eq=False)
class Variable:
    """A predictor on all rows of the data. A factor has only the levels of the rows in use."""

    label: str
    vector: Vector

    @cached_property
    def contrasts(self) -> tuple[Floats, list[str]]:
        default = POLYNOMIAL if self.vector.kind == "ordered" else TREATMENT
        return (self.vector.contrast or default).build_coding(self.label, self.vector.levels)

    @property
    def has_dummies(self) -> bool:
        return self.vector.contrast is None and self.vector.kind != "ordered"

    @property
    def baseline(self) -> str | None:
        """The reference level, which the contrasts code as all zeros; None if there is none."""
        if self.has_dummies or not self.vector.levels:
            return next(iter(self.vector.levels), None)
        coded = zip(self.vector.levels, self.contrasts[0], strict=True)
        return next((level for level, row in coded if not row.any()), None)

    def restrict_levels(self, rows: RowIndexer) -> Variable:
        """Drop the levels absent from `rows`, and the contrasts if they then become invalid."""
        vector = self.vector.drop_unused_levels(rows) if self.vector.is_labelled else self.vector
        if vector.levels == self.vector.levels:
            return self
        if len(vector.levels) == 1:
            return Variable(self.label, replace(vector, kind="factor", contrast=None))
        restricted = Variable(self.label, vector)
        try:
            restricted.list_column_names(reduced=True)
        except CmcError:
            return Variable(self.label, replace(vector, contrast=None))
        return restricted

    def count_columns(self, reduced: bool) -> int:
        return len(self.vector.levels) - reduced if self.vector.levels else self.vector.width

    def list_column_names(self, reduced: bool) -> list[str]:
        if not self.vector.levels:
            suffixes: Sequence[str] = self.vector.names if self.vector.width > 1 else [""]
        elif reduced and not self.has_dummies:
            suffixes = self.contrasts[1]
        else:
            suffixes = self.vector.levels[reduced:]
        return [self.label + suffix for suffix in suffixes]

    def encode_values(self, values: Floats, reduced: bool, dummies: bool) -> np.ndarray:
        """Encode `values` as a transposed matrix of shape (n_columns, n_values)."""
        if not self.vector.levels:
            return values.T if values.ndim == 2 else values[None]
        if reduced and not (dummies or self.has_dummies):
            return self.contrasts[0].T[:, values.astype(np.intp)]
        return values == np.arange(reduced, len(self.vector.levels))[:, None]


def _list_term_blocks(term: Term, reduced: frozenset[str] = frozenset()) -> list[frozenset[str]]:
    """List the blocks (variable sets) that `term` spans if `reduced` is contrast-coded."""
    if not term.factors:
        return [frozenset(term.variables)]
    free = [label for label in term.variables if label in term.factors and label not in reduced]
    fixed = frozenset(term.variables).difference(free)
    return [fixed.union(s) for size in range(len(free) + 1) for s in combinations(free, size)]


def _find_r_reduced_factors(terms: Sequence[Term], intercept: bool) -> list[frozenset[str]]:
    containing: dict[str, set[int]] = defaultdict(set)
    needs_constant, reduced = not intercept, []
    for index, term in enumerate(terms):
        coded = []
        for factor in (label for label in term.variables if label in term.factors):
            margin = sorted((containing[v] for v in term.variables if v != factor), key=len)
            if needs_constant:
                needs_constant = False
            elif not margin or set.intersection(*margin):
                coded.append(factor)
        reduced.append(frozenset(coded))
        for label in term.variables:
            containing[label].add(index)
    return reduced


def find_reduced_factors(terms: Sequence[Term], intercept: bool) -> list[frozenset[str]]:
    """Return each term's contrast-coded factors in the model matrix."""
    if not any(term.factors for term in terms):
        return [term.factors for term in terms]
    r_reduced = _find_r_reduced_factors(terms, intercept)
    spanned: set[frozenset[str]] = {frozenset()} if intercept else set()
    spanned_in_r, complete = set(spanned), []
    for term, reduced in zip(terms, r_reduced, strict=True):
        labels = frozenset(term.variables)
        complete.append(frozenset(f for f in term.factors if labels - {f} in spanned))
        spanned.update(_list_term_blocks(term))
        spanned_in_r.update(_list_term_blocks(term, reduced))
    return r_reduced if spanned_in_r == spanned else complete


def find_column_blocks(terms: Sequence[Term], intercept: bool) -> list[tuple[BlockSpec, list[int]]]:
    """List each column block with the indices of the terms that span it."""
    blocks: dict[frozenset[str], tuple[BlockSpec, list[int]]] = {}
    for index, term in enumerate(terms):
        for block in _list_term_blocks(term):
            if block or not intercept:
                spec = [(label, True) for label in term.variables if label in block]
                blocks.setdefault(block, (spec, []))[1].append(index)
    return list(blocks.values())


def count_block_columns(block: BlockSpec, variables: Mapping[str, Variable]) -> int:
    return prod([variables[label].count_columns(reduced) for label, reduced in block])


def list_block_names(block: BlockSpec, variables: Mapping[str, Variable]) -> list[str]:
    if not block:
        return ["(Intercept)"]
    names = [variables[label].list_column_names(reduced) for label, reduced in reversed(block)]
    return [":".join(reversed(parts)) for parts in product(*names)]


def check_size(n_rows: int, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS or 8 * n_rows * n_columns > MAX_BYTES:
        raise CmcError(
            f"the design would have {n_rows:,} rows and at least {min(n_columns, 10**15):,} "
            f"columns, which exceeds the limits of {MAX_COLUMNS:,} columns and "
            f"{MAX_BYTES // 2**30} GiB; use fewer interactions, or factors with fewer levels"
        )


def check_magnitudes(values: Floats, get_label: Callable[[int], str]) -> None:
    """Reject a column whose squares overflow or underflow, which corrupts ranks and deviances."""
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->j", values, values)
    for column in np.flatnonzero(~((squares > 1e-280) & (squares < 1e280))).tolist():
        if largest := np.abs(values[:, column]).max(initial=0):
            raise CmcError(
                f"{get_label(column)} is too {'large' if largest > 1 else 'small'} to compute "
                f"with (its largest value is {largest:.3g}); change its units, take logarithms, "
                "or check for missing-value codes"
            )


def check_design_size(
    terms: Sequence[Term], variables: Mapping[str, Variable], n_rows: int, intercept: bool
) -> None:
    if all(len(term.variables) == 1 for term in terms):
        check_size(n_rows, sum(variable.count_columns(True) for variable in variables.values()))
        return
    # Check two lower bounds first, because enumerating the blocks of a huge design is too slow.
    reduced = [count_block_columns([(v, True) for v in t.variables], variables) for t in terms]
    full = [count_block_columns([(v, False) for v in t.variables], variables) for t in terms]
    check_size(n_rows, max(sum(reduced), max(full) - 1))
    blocks = find_column_blocks(terms, intercept)
    check_size(n_rows, sum(count_block_columns(block, variables) for block, _ in blocks))


def encode_blocks(
    blocks: Sequence[BlockSpec],
    variables: Mapping[str, Variable],
    values: Mapping[str, Floats],
    rows: RowIndexer,
    n_rows: int,
    dummies: bool = False,
) -> tuple[Floats, list[int]]:
    """Return the Fortran-order matrix of `blocks` and their widths; `dummies` ignores contrasts."""
    widths = [count_block_columns(block, variables) for block in blocks]
    check_size(n_rows, sum(widths))
    transposed, start = np.empty((sum(widths), n_rows)), 0
    for block, width in zip(blocks, widths, strict=True):
        if not width:
            continue
        parts = [
            variables[v].encode_values(values[v][rows], reduced, dummies) for v, reduced in block
        ]
        target, start = transposed[start : start + width], start + width
        if len(parts) < 2:
            target[:] = parts[0] if parts else 1
            continue
        # As in R, the columns of the first variable vary fastest.
        size = len(parts[0])
        target[:size] = parts[0]
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                for j in reversed(range(len(part))):
                    np.multiply(target[:size], part[j], out=target[j * size : (j + 1) * size])
                size *= len(part)
        if not np.isfinite(target).all():
            label = ":".join(label for label, _ in block)
            raise CmcError(f"{label} is too large to compute; rescale its variables")
    return transposed.T, widths
