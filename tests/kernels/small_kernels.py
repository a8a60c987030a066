"""Small kernels that compile quickly."""

import numpy as np

from cmcformula.kernels.decorators import entry_point, kernel
from cmcformula.kernels.elementary import exp, log
from cmcformula.kernels.routine import Routine, run_routine
from cmcformula.kernels.structs import Struct, Vector

FACTOR = 2.0


class ExpLogState(Struct):
    x: Vector
    exponentials: Vector
    logarithms: Vector


class CallerState(Struct):
    inner: Routine
    total: Vector


@kernel
def scale_value(x: float, shift: float = 0.0) -> float:
    return FACTOR * x + shift


@entry_point
def compute_exp_and_log(state: ExpLogState) -> None:
    for i in range(len(state.x)):
        state.exponentials[i] = exp(state.x[i])
        state.logarithms[i] = log(np.exp(state.x[i]))


@entry_point
def call_and_scale(state: CallerState) -> None:
    """Docstrings are dropped under -OO."""
    run_routine(state.inner)
    state.total[0] = scale_value(state.total[0])


def build_scaling_routine(inner=lambda total: total.fill(3.0)):
    total = np.zeros(1)
    return Routine(call_and_scale, CallerState(Routine(inner, total), total))
