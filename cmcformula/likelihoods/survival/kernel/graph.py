"""A choice likelihood, such as Cox's partial likelihood, as a graph of shared partial sums.

A node's *paths* are those of the previous node, if the two are linked, and those of its source
node, each extended by the node's row. Node 0 has only the empty path. A path's score is the sum of
its rows' linear predictors and its nodes' shifts. Each *root* is one choice among its paths, with
probabilities proportional to exp(score).

A risk set is thus the previous one plus some rows. The subsets of c cases among j rows are those
among j - 1 rows, and those of c - 1 cases extended by row j. Both recurrences take one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from cmcformula.kernels.structs import Indices, RowIndices, Struct, Vector
from cmcformula.numerics.linalg import Floats, Ints

NO_ROW = -1


class RiskSetGraph(Struct):
    """Arrays indexed by node. A source is in an earlier stage, and no link crosses stages."""

    stages: Indices  # stage s has the nodes stages[s] to stages[s + 1] - 1
    row: Indices
    source: RowIndices
    linked: Vector  # 1 if the node is linked to the previous node, otherwise 0
    shift: Vector  # includes the row's offset
    # The weight of the observed choices that traverse the node's source edge, and its link.
    edge_weight: Vector
    link_weight: Vector
    roots: RowIndices
    root_weight: Vector
    constant: float  # -2 loglik minus the loss, which omits the shifts of the observed paths


@dataclass(frozen=True, kw_only=True)
class GraphStage:
    """One stage of a `RiskSetGraph`, with `shift` excluding offsets. Scalars are broadcast."""

    linked: Ints
    row: ArrayLike = NO_ROW
    source: ArrayLike = 0
    shift: ArrayLike = 0.0
    edge_weight: ArrayLike = 0.0
    link_weight: ArrayLike = 0.0


def build_graph(
    stages: Sequence[GraphStage], roots: Ints, root_weight: Floats, offset: Floats
) -> RiskSetGraph:
    """Concatenate `stages` into a graph, numbering their nodes from 1."""
    stages = [GraphStage(linked=np.zeros(1)), *(stage for stage in stages if len(stage.linked))]

    def concat_attr(name: str, dtype: type) -> Ints:
        parts = [np.broadcast_to(getattr(stage, name), len(stage.linked)) for stage in stages]
        return np.concatenate(parts, dtype=dtype, casting="unsafe")

    row, shift = concat_attr("row", np.int64), concat_attr("shift", float)
    edge_weight, link_weight = concat_attr("edge_weight", float), concat_attr("link_weight", float)
    return RiskSetGraph(
        np.cumsum([len(stage.linked) for stage in stages]), row, concat_attr("source", np.uint32),
        concat_attr("linked", float), shift + np.append(offset, 0)[row], edge_weight, link_weight,
        roots.astype(np.uint32), root_weight.astype(float), 2 * float(edge_weight @ shift),
    )  # fmt: skip


def rescale_weights(graph: RiskSetGraph, unit: float) -> RiskSetGraph:
    """Return the graph with its weights, and hence its loss, divided by `unit`."""
    weights = ("edge_weight", "link_weight", "root_weight", "constant")
    if unit == 1:
        return graph
    return replace(graph, **{name: getattr(graph, name) / unit for name in weights})


def is_same_as_previous(labels: Ints) -> Ints:
    """Return whether each label equals its predecessor."""
    return np.r_[False, labels[1:] == labels[:-1]][: len(labels)]


def index_within_runs(lengths: Ints) -> Ints:
    """Return the concatenation of arange(n) for each n in `lengths`."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
