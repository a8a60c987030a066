"""Open nodes: the unexplored subtrees, as picklable arrays."""

from dataclasses import dataclass

import numpy as np

from cmcformula.numerics.linalg import Floats, Ints
from cmcformula.search.tree.state import AT_LEAST_ONE_OUT, FREE, IN

# Nodes per worker in a partition, to balance the load across unequal subtrees.
_NODES_PER_WORKER = 12


@dataclass(frozen=True)
class OpenNodes:
    """One node per row; the last is explored first."""

    status: Ints
    lower_bound: Floats  # by size: no model of the node has a lower loss

    def __len__(self) -> int:
        return len(self.status)

    def __getitem__(self, rows: slice | Ints) -> OpenNodes:
        return OpenNodes(self.status[rows], self.lower_bound[rows])

    @staticmethod
    def from_status(status: Ints, size_count: int) -> OpenNodes:
        return OpenNodes(status, np.full((len(status), size_count), -np.inf))

    @staticmethod
    def from_parts(parts: list[OpenNodes]) -> OpenNodes:
        status = np.concatenate([part.status for part in parts])
        return OpenNodes(status, np.concatenate([part.lower_bound for part in parts]))

    def prune_nodes(self, cutoff: Floats) -> OpenNodes:
        """Return the nodes whose dual bound is below `cutoff` for some size."""
        return self[np.flatnonzero((self.lower_bound < cutoff).any(axis=1))]

    def partition_nodes(self, worker_count: int) -> list[OpenNodes]:
        """Partition the nodes among workers, bisecting those with the most pending children."""
        nodes = self
        while len(nodes) < _NODES_PER_WORKER * worker_count:
            pending = (nodes.status >= AT_LEAST_ONE_OUT).sum(axis=1)
            index = int(pending.argmax())
            if pending[index] < 2:
                break
            halves = nodes[np.array([index, index])]
            first, second = halves.status
            is_late = first >= np.sort(first[first >= AT_LEAST_ONE_OUT])[pending[index] // 2]
            second[(second >= AT_LEAST_ONE_OUT) & ~is_late], first[is_late] = IN, FREE
            nodes = OpenNodes.from_parts([nodes[:index], halves, nodes[index + 1 :]])
        return [nodes[start::worker_count] for start in range(min(worker_count, len(nodes)))]
