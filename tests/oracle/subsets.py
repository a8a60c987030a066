"""A problem, its design matrix, and the rank and admissibility of every subset of its terms.

A subset is a bit mask, whose bit t is set if it contains term t. Ranks need no tolerance: the data
are read as their decimal representations, and eliminated exactly modulo a large prime.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np
import pandas as pd

PRIME = 2**31 - 1


@dataclass
class Problem:
    """`terms` are labels in R's order. `frame` has `y`, and may have weights `w` and offset `o`."""

    frame: pd.DataFrame
    terms: list[str]
    family: str
    intercept: bool = True
    constraints: dict = field(default_factory=dict)

    def build_formula(self, terms=None):
        offset = ["offset(o)"] * ("o" in self.frame)
        terms = self.terms if terms is None else terms
        return "y ~ " + " + ".join([str(int(self.intercept)), *terms, *offset])


def parse_powers(label):
    """Return the power of each variable in a term such as `g:I(x^2)`."""
    powers_by_name = Counter()
    for part in label.split(":"):
        name, _, power = part.removeprefix("I(").removesuffix(")").partition("^")
        powers_by_name[name] += int(power or 1)
    return powers_by_name


class Subsets:
    """Every subset of a problem's terms, on the rows with positive weight."""

    def __init__(self, problem):
        frame = problem.frame
        frame = frame[frame.w > 0] if "w" in frame else frame
        self.problem, self.n = problem, len(frame)
        self.y = frame.y.to_numpy(float)
        self.weights = frame.w.to_numpy(float) if "w" in frame else np.ones(self.n)
        self.offset = frame.o.to_numpy(float) if "o" in frame else np.zeros(self.n)
        self._powers = [parse_powers(label) for label in problem.terms]
        variables = {name: _encode_variable(frame[name]) for name in set().union(*self._powers)}
        ones = np.ones((int(problem.intercept), self.n), int)
        blocks = [
            (ones, ones),
            *(_build_term_columns(term, variables, self.n) for term in self._powers),
        ]
        self.columns = np.concatenate([values for values, _ in blocks], dtype=float)
        self.bases = _find_bases([residues for _, residues in blocks])
        self.rank = self.bases.sum(axis=1)
        self.size = self.rank - problem.intercept
        self.full = len(self.rank) - 1
        self.admissible = self._find_admissible()

    def encode_mask(self, labels):
        return sum(1 << self._powers.index(parse_powers(label)) for label in labels)

    def decode_mask(self, subset):
        return [label for t, label in enumerate(self.problem.terms) if subset >> t & 1]

    def get_tie_key(self, subset):
        """Return the sort key that breaks ties: fewer terms first, then earlier terms."""
        terms = [t for t in range(len(self._powers)) if subset >> t & 1]
        return len(terms), terms

    def have_same_span(self, one, other):
        return self.rank[one] == self.rank[other] == self.rank[one | other]

    def is_nearly_aliased(self, subset):
        """Return whether the independent columns are close to R's rank tolerance of 1e-11."""
        x = self.columns[self.bases[subset]]
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
        return np.linalg.svd(x, compute_uv=False).min(initial=1) < 1e-10

    def _find_admissible(self):
        terms, constraints = self.problem.terms, self.problem.constraints
        is_included = {label: np.arange(self.full + 1) >> t & 1 for t, label in enumerate(terms)}
        pairs = itertools.permutations(terms, 2)
        implications = [
            (high, low) for high, low in pairs if parse_powers(low) <= parse_powers(high)
        ]
        for group in constraints.get("groups", ()):
            implications += itertools.permutations(group, 2)
        for label, required in constraints.get("requires", {}).items():
            implications += [(label, other) for other in required]
        cap = self.n if self.rank[self.full] < self.n else int(self.n / np.log(self.n))
        return np.all(
            [
                self.size <= constraints.get("max_size", cap),
                *(is_included[high] <= is_included[low] for high, low in implications),
                *(is_included[label] == 1 for label in constraints.get("keep", ())),
                *(
                    sum(map(is_included.get, group)) <= 1
                    for group in constraints.get("exclusive", ())
                ),
            ],
            axis=0,
        )


def _encode_variable(column):
    """Return the transposed columns as floats and as residues. A factor has one per level."""
    if not pd.api.types.is_numeric_dtype(column):
        codes, levels = pd.factorize(column)
        cells = (codes == np.arange(len(levels))[:, None]).astype(int)
        return cells, cells
    values, inverse_index = np.unique(column.to_numpy(float), return_inverse=True)
    ratios = [Decimal(repr(value)).as_integer_ratio() for value in values.tolist()]
    residues = np.array(
        [numerator * pow(denominator, -1, PRIME) % PRIME for numerator, denominator in ratios]
    )
    return values[None, inverse_index], residues[None, inverse_index]


def _build_term_columns(term, variables, n):
    """Return a column for every nonempty cell of `term`, regardless of the model's other terms."""
    values, residues = np.ones((1, n)), np.ones((1, n), int)
    for name in term.elements():
        values = (values[:, None] * variables[name][0]).reshape(-1, n)
        residues = (residues[:, None] * variables[name][1]).reshape(-1, n) % PRIME
    # The rarest cells come first and stay in the basis, which avoids cancellation under separation.
    counts = np.count_nonzero(residues, axis=1)
    nonempty = np.argsort(counts, kind="stable")[np.sum(counts == 0) :]
    return values[nonempty], residues[nonempty]


def _find_bases(blocks):
    """Return each subset's mask of columns independent of earlier ones. All include block 0."""
    remaining = np.concatenate(blocks)[None]
    bases, column_index = np.zeros(remaining.shape[:2], bool), 0
    for block_index, block in enumerate(blocks):
        excluded = remaining[:, len(block) :], bases.copy()
        subset_index = np.arange(len(remaining))
        for _ in block:
            column, remaining = remaining[:, 0], remaining[:, 1:]
            row = column.argmax(axis=1)
            pivot = column[subset_index, row]
            bases[:, column_index], column_index = pivot > 0, column_index + 1
            update = remaining[subset_index, :, row][:, :, None] * column[:, None]
            remaining = (remaining * np.maximum(pivot, 1)[:, None, None] - update) % PRIME
        if block_index:
            remaining, bases = (
                np.concatenate([excluded[0], remaining]),
                np.concatenate([excluded[1], bases]),
            )
    return bases
