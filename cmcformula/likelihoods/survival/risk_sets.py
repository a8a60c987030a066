"""Risk sets, and the graph that sums over them.

Rows at risk from their stratum's first event form one run, in decreasing order of time. Any other
row's span of risk sets is split at a pivot, its index with the most trailing zero bits. Spans that
end at one pivot are nested, so they also form a run, and a risk set gathers one node from each of
at most log2(sets) runs. No row is subtracted, which avoids cancellation.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmcformula.likelihoods.rows import Codes, Mask, Rows
from cmcformula.likelihoods.survival.kernel.graph import (
    NO_ROW,
    GraphStage,
    RiskSetGraph,
    build_graph,
    index_within_runs,
    is_same_as_previous,
)
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class EventRows(Rows):
    """`y` is (time, status) or (start, stop, status). `intercept` is True if a design has one."""

    strata: Codes
    intercept: bool

    @property
    def is_event(self) -> Mask:
        return (self.y[:, -1] > 0) & (self.weights > 0)

    @cached_property
    def risk_sets(self) -> RiskSets:
        y, events = self.y, self.is_event
        times = np.unique(y[events, -2])

        def make_keys(values: Floats) -> Codes:
            # searchsorted is several times faster on sorted queries.
            order, indices = np.argsort(values), np.empty(len(values), np.intp)
            indices[order] = np.searchsorted(times, values[order], "right")
            return base + indices

        base = self.strata.astype(np.intp) * (len(times) + 1)
        stop, start = make_keys(y[:, -2]), make_keys(y[:, 0]) if y.shape[1] == 3 else base
        sets = np.unique(stop[events])
        first, after = start, stop
        if base.any():
            first, after = np.searchsorted(sets, [start, stop], "right")
        stratum, index = np.divmod(sets, len(times) + 1)
        event_rows = np.flatnonzero(events)
        event_rows = event_rows[np.argsort(after[event_rows], kind="stable")]
        return RiskSets(times[index - 1], stratum, first, after - 1, event_rows)


@dataclass(frozen=True)
class RiskSets:
    """Event times, ascending within strata. A row is in the sets `first_set` to `last_set`."""

    time: Floats
    stratum: Codes
    first_set: Codes
    last_set: Codes
    event_rows: Codes  # the rows with an event, sorted by set

    @property
    def event_sets(self) -> Codes:
        """The set of each of `event_rows`."""
        return self.last_set[self.event_rows]

    @cached_property
    def event_counts(self) -> Codes:
        """Each set's number of events."""
        return np.bincount(self.event_sets, minlength=len(self.time))


def build_cox_graph(obs: EventRows, efron: bool) -> RiskSetGraph:
    """Return the graph of the partial likelihood, which has a root for each risk set.

    With `efron`, d tied events have d roots, each adding 1 / d of their total risk to the last.
    """
    sets, weights, events = obs.risk_sets, obs.weights, obs.is_event
    event_rows, event_set = sets.event_rows, sets.event_sets
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights)
    total = np.bincount(event_set, weights[event_rows], len(sets.time))
    cumulative = np.cumsum(weights[event_rows]) - weights[event_rows]
    first_event = np.arange(len(event_rows)) - index_within_runs(sets.event_counts)
    prior_weight = cumulative - cumulative[first_event]
    tied = efron & (sets.event_counts[event_set] > 1)
    tied_rows = event_rows[tied]
    ties = GraphStage(
        linked=is_same_as_previous(event_set[tied]), row=tied_rows, shift=log_weights[tied_rows],
        edge_weight=weights[tied_rows], link_weight=prior_weight[tied],
    )  # fmt: skip
    tie_end = np.cumsum(np.bincount(event_set[tied], minlength=len(sets.time)))

    present = (weights > 0) & (sets.first_set <= sets.last_set)
    first_sets = np.flatnonzero(~is_same_as_previous(sets.stratum))
    if np.isin(sets.first_set[present], first_sets).all():
        stages, others = [ties], np.flatnonzero(present & ~events)
        row, source, other_set = others, np.zeros(len(others), int), sets.last_set[others]
        run_of_set = sets.stratum
    else:
        spanning = np.flatnonzero(present & (sets.first_set <= sets.last_set - events))
        spans = sets.first_set[spanning], (sets.last_set - events)[spanning]
        index, linked, source, other_set = _build_nested_runs(*spans, first_sets, len(sets.time))
        members = spanning[index]
        stages = [ties, GraphStage(linked=linked, row=members, shift=log_weights[members])]
        source, row = source + 1 + tied.sum(), np.full(len(source), NO_ROW)
        run_of_set = np.arange(len(sets.time))

    # The last stage lists each set's non-event members and then its events, in reverse set order.
    node_set, zeros = np.r_[other_set, event_set], np.zeros(len(row))
    order = np.argsort(-node_set, kind="stable")
    root_weight = np.where(tied, (total / sets.event_counts)[event_set], weights[event_rows])
    row = np.r_[row, np.where(tied, NO_ROW, event_rows)]
    log_tie_counts = tied * np.log(sets.event_counts[event_set])
    shift = np.append(log_weights, 0)[row] - np.r_[zeros, log_tie_counts]
    last = GraphStage(
        linked=is_same_as_previous(run_of_set[node_set[order]]), row=row[order], shift=shift[order],
        source=np.r_[source, tied * tie_end[event_set]][order],
        edge_weight=np.r_[zeros, root_weight][order],
        link_weight=np.r_[zeros, prior_weight * (not efron)][order],
    )  # fmt: skip
    node = np.empty(len(order), int)
    node[order] = 1 + sum(len(stage.linked) for stage in stages) + np.arange(len(order))
    roots = node[len(zeros) :]
    if not efron:
        roots, root_weight = roots[np.cumsum(sets.event_counts) - 1], total
    return build_graph([*stages, last], roots, root_weight, obs.offset)


def _build_nested_runs(
    first: Codes, last: Codes, first_sets: Codes, sets: int
) -> tuple[Codes, Mask, Codes, Codes]:
    """Group spans of risk sets into nested runs. `first_sets` has each stratum's first set.

    Return each node's span and link, and the (node, set) pairs where the set includes the node.
    """
    low_bits = np.maximum(np.frexp(first ^ last)[1] - 1, 0)
    pivot = np.where(np.isin(first, first_sets), first, last >> low_bits << low_bits)
    split = np.flatnonzero(first < pivot)
    span = np.r_[np.arange(len(first)), split]
    # Even runs extend forwards from their pivot, and odd runs backwards from pivot - 1.
    run = np.r_[2 * pivot, 2 * pivot[split] + 1]
    length = np.r_[last - pivot, pivot[split] - first[split] - 1] + 1
    order = np.argsort(run * (sets + 1) - length, kind="stable")
    span, run, length = span[order], run[order], length[order]
    linked = is_same_as_previous(run)
    # A node is paired with the sets that it covers and the next node of its run does not.
    next_length = np.append(length[1:] * linked[1:], 0)[: len(length)]
    node = np.repeat(np.arange(len(run)), length - next_length)
    distance = next_length[node] + index_within_runs(length - next_length)
    return span, linked, node, run[node] // 2 + np.where(run[node] % 2, -1 - distance, distance)
