"""Conversions between a Wald cost and a loss increase; `smooth.certificate` has the proof."""

import math
from typing import Any

import numpy as np

from cmcformula.kernels.decorators import kernel
from cmcformula.kernels.elementary import maximum, where
from cmcformula.search.tree.state import PRUNED, Record


@kernel
def to_deviance_increase(wald: Any, kappa: float) -> Any:
    """Return f(wald), the minimum deviance increase implied by a Wald cost (scalar or array)."""
    if kappa == 0:
        return wald
    s = kappa * np.sqrt(wald)
    return where(s < 1e-3, wald * (1 - s / 3), 2 * (np.exp(-s) + s - 1) / (kappa * kappa))


@kernel
def to_wald_cost(increase: float, kappa: float) -> float:
    """Return a tight upper bound on the Wald cost that implies this deviance `increase`."""
    target = 0.5 * increase * kappa * kappa
    if kappa == 0 or target == math.inf:
        return increase
    # Both initial values exceed the root, and so do Newton iterates on a convex function.
    s = min(target + 1, math.sqrt(2 * target) + 0.5 * target)
    if s > 0.03:
        decay = math.exp(-s)
        s -= (decay + s - 1 - target) / (1 - decay)
    return (s / kappa) ** 2


@kernel
def compute_lower_bound(frame: Record, wald: Any) -> Any:
    """Return a dual bound for the node's models at Wald cost `wald` from its relaxation."""
    if frame["kappa"] == math.inf:
        return frame["lower_bound"]
    increase = to_deviance_increase(frame["path_cost"] + wald, frame["kappa"])
    return maximum(frame["base"] + frame["shrink"] * increase, frame["lower_bound"])


@kernel
def compute_cutoff_slack(frame: Record, cutoff: float) -> float:
    """Return the Wald cost from the relaxation at which the dual bound reaches `cutoff`."""
    if frame["lower_bound"] >= cutoff:
        return PRUNED
    if frame["kappa"] == math.inf:
        return math.inf
    increase = (cutoff - frame["base"]) / frame["shrink"]
    return to_wald_cost(increase, frame["kappa"]) - frame["path_cost"]
