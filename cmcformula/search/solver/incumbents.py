"""The incumbents of a search, held outside the tree in the objective's units."""

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.tree.incumbents import compute_tie_tolerance, update_incumbent
from cmcformula.search.tree.state import STATUS, IncumbentState, TieRule


class Incumbents:
    """The best known model of each size, among those below the initial `cutoff`."""

    def __init__(self, ties: TieRule, cutoff: Floats) -> None:
        self.loss, self.cutoff = np.full(len(cutoff), np.inf), cutoff.astype(float)
        self.status = np.zeros((len(cutoff), len(ties.is_term)), dtype=STATUS)
        self.ties = ties

    @property
    def known_sizes(self) -> Ints:
        return np.flatnonzero(np.isfinite(self.loss))

    def copy_empty(self) -> Incumbents:
        """Return an instance with the same feasible sizes and no incumbent."""
        return Incumbents(self.ties, np.where(self.cutoff > -np.inf, np.inf, -np.inf))

    def add_solutions(self, status: Ints, size: Ints, loss: Floats) -> None:
        state = IncumbentState(self.loss, self.status, self.cutoff, self.ties)
        for model, k, value in zip(status, size, loss, strict=True):
            if value < self.cutoff[k]:
                update_incumbent(state, model, k, value)

    def compute_tolerance(self, loss: Floats | float) -> Floats:
        """Return the tie tolerance of each loss; non-finite losses are treated as 0."""
        return compute_tie_tolerance(self.ties, np.where(np.isfinite(loss), loss, 0.0))
