"""Harrell's concordance: the fraction of comparable pairs whose earlier event has higher risk."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cmcformula.inference.covariance import expand_dimensions
from cmcformula.likelihoods.rows import Codes
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.numerics.linalg import Floats

# The relative difference that summation order can cause between equal rows' linear predictors.
_TIE_TOLERANCE = 1e-14


def compute_concordance(obs: EventRows, eta: Floats, clusters: Sequence[Codes]) -> Floats:
    """Return the concordance of `eta` and its infinitesimal jackknife error, in O(n log n).

    Pairs are formed within strata, and tied risks count 0.5. NaN if no pair is comparable.
    """
    sets, weights, ranks = obs.risk_sets, obs.weights, compute_ranks(eta)
    events, end = sets.event_rows, sets.last_set - obs.is_event
    # Compare each row with the events that it survives, and then each event with those rows.
    rows, net, pairs = _compare_with_earlier_events(obs, ranks)
    if not (total := weights @ pairs) > 0:
        return np.full(2, np.nan)
    somers_d, delayed = weights @ net / total, rows[sets.first_set[rows] > 0]
    positions = np.r_[end[rows], sets.first_set[delayed] - 1]
    order = np.argsort(positions, kind="stable")
    points, signed = np.r_[rows, delayed][order], np.r_[weights[rows], -weights[delayed]][order]
    low = np.searchsorted(positions[order], sets.last_set[events])
    event_net, event_pairs = _compare_ranks_in_ranges(
        ranks[points], signed, low, np.full_like(low, len(points)), ranks[events]
    )
    net[events] -= event_net
    pairs[events] += event_pairs
    influence = weights * (net - somers_d * pairs) / (2 * total)
    totals = [(sign, np.bincount(codes, influence)) for sign, codes in expand_dimensions(clusters)]
    variance = sum(sign * (total @ total) for sign, total in totals or [(1, influence)])
    return np.array([(1 + somers_d) / 2, variance**0.5 if variance >= 0 else np.nan])


def compute_concordance_index(obs: EventRows, eta: Floats) -> float:
    """Return the concordance of `compute_concordance` alone, which takes half the time."""
    _, net, pairs = _compare_with_earlier_events(obs, compute_ranks(eta))
    return _convert_to_concordance(obs.weights @ net, obs.weights @ pairs)


def compute_response_concordance(y: Floats, predicted: Floats, weights: Floats) -> float:
    """Return the fraction of pairs with different `y` that `predicted` orders correctly."""
    order = np.argsort(-y, kind="stable")
    ranks, weights = compute_ranks(predicted)[order], weights[order]
    higher_counts = np.searchsorted(-y[order], -y[order])
    net, pairs = _compare_ranks_in_ranges(ranks, weights, 0 * higher_counts, higher_counts, ranks)
    return _convert_to_concordance(weights @ net, weights @ pairs)


def _convert_to_concordance(net: Any, pairs: Any) -> float:
    return float((1 + net / pairs) / 2) if pairs > 0 else np.nan


def _compare_with_earlier_events(obs: EventRows, ranks: Codes) -> tuple[Codes, Floats, Floats]:
    """Return the rows that survive an event, by last risk set, and each row's weights of
    concordant minus discordant events and of all such events."""
    sets, weights = obs.risk_sets, obs.weights
    events, end = sets.event_rows, sets.last_set - obs.is_event
    rows = np.flatnonzero((sets.first_set <= end) & (weights > 0))
    rows = rows[np.argsort(end[rows], kind="stable")]
    net, pairs = np.zeros((2, len(ranks)))
    bounds = np.r_[0, np.cumsum(sets.event_counts)]
    spans = bounds[sets.first_set[rows]], bounds[end[rows] + 1]
    net[rows], pairs[rows] = _compare_ranks_in_ranges(
        ranks[events], weights[events], *spans, ranks[rows]
    )
    return rows, net, pairs


def compute_ranks(values: Floats) -> Codes:
    """Return dense ranks, in which values that differ by rounding error are tied."""
    distinct, inverse = np.unique(values, return_inverse=True)
    tolerance = _TIE_TOLERANCE * (np.abs(distinct[1:]) + np.median(np.abs(distinct)))
    return np.r_[0, np.cumsum(np.diff(distinct) > tolerance)][inverse]


def _compare_ranks_in_ranges(
    ranks: Codes, weights: Floats, low: Codes, high: Codes, query: Codes
) -> tuple[Floats, Floats]:
    """Return, per range [low, high), the weight ranked above `query` minus below, and the total.

    The points are partitioned by each bit of their ranks in turn, as in a wavelet matrix, and each
    range is narrowed to the points whose rank shares the current prefix of `query`.
    """
    cumulative, zeros = np.zeros(len(ranks) + 1), np.zeros(len(ranks) + 1, np.intp)
    weights.cumsum(out=cumulative[1:])
    total, below = cumulative[high] - cumulative[low], np.zeros(len(query))
    bounds, in_range = np.array([low, high]), total
    for bit in reversed(range(int(max(ranks.max(initial=0), query.max(initial=0))).bit_length())):
        is_one, has_bit = ranks & (1 << bit) != 0, query & (1 << bit) != 0
        (~is_one).cumsum(out=zeros[1:])
        order = is_one.argsort(kind="stable")
        ranks, weights, before = ranks[order], weights[order], zeros[bounds]
        bounds = before + has_bit * (zeros[-1] + bounds - 2 * before)
        weights.cumsum(out=cumulative[1:])
        narrowed = cumulative[bounds[1]] - cumulative[bounds[0]]
        below += has_bit * (in_range - narrowed)
        in_range = narrowed
    return total - 2 * below - in_range, total
