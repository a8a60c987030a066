"""The admissible models, as clauses over units."""

from dataclasses import dataclass

type Clause = tuple[int, ...]
type CardinalityLimit = tuple[int, tuple[int, ...]]


@dataclass(frozen=True)
class Rules:
    """The clauses and limits that define the admissible sets of units.

    A unit is a block of columns that is included or excluded as a whole: the columns of one term,
    one degree of a polynomial, or a hidden unit for columns that several terms share.
    """

    n_units: int  # units are numbered in formula order
    # A model must satisfy a literal of every clause: u + 1 includes unit u, -(u + 1) excludes it.
    clauses: tuple[Clause, ...]
    # False for hidden units and for polynomial degrees above 1. Ties are broken by fewer terms,
    # then by lower unit indices.
    is_term: tuple[bool, ...]
    max_size: int | None
    limits: tuple[CardinalityLimit, ...] = ()  # (N, units) allows at most N of the zero-based units
