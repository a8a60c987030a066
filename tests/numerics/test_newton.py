"""The shared Newton solver, on losses with known minima."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from cmcformula.numerics.newton import (
    COXPH_OPTIONS,
    GLM_FIT_OPTIONS,
    STRICT_OPTIONS,
    compute_newton_step,
    minimize_loss,
)


class QuadraticIterate(NamedTuple):
    """A `NewtonIterate` for a model that supplies the gradient and Hessian of its loss."""

    coef: np.ndarray
    loss: float
    derivatives: Callable[[], tuple[np.ndarray, np.ndarray]]

    def compute_step(self, damping):
        return compute_newton_step(*self.derivatives())


def build_logistic_loss(x, y):
    sign = 2 * np.asarray(y) - 1

    def evaluate_loss(coef):
        margin = sign * (x @ coef)
        error_probability = special.expit(-margin)
        hessian = 2 * x.T * (error_probability * special.expit(margin)) @ x
        loss = 2 * np.logaddexp(0, -margin).sum()
        return QuadraticIterate(coef, loss, lambda: (-2 * (sign * error_probability) @ x, hessian))

    return evaluate_loss


def run_newton(evaluate_loss, start, rule=STRICT_OPTIONS):
    return minimize_loss(evaluate_loss, evaluate_loss(np.array(start, dtype=float)), rule)


@pytest.mark.parametrize("rule", [GLM_FIT_OPTIONS, COXPH_OPTIONS, STRICT_OPTIONS])
def test_steps_outside_domain_are_shortened(rule):
    def evaluate_loss(b):
        loss = b[0] - np.log(b[0]) if b[0] > 0 else np.nan
        return QuadraticIterate(b, loss, lambda: (1 - 1 / b, np.diag(b**-2)))

    result = run_newton(evaluate_loss, [7], rule)
    assert result.converged
    assert_allclose(result.last.coef, 1, 1e-5)
    assert not run_newton(evaluate_loss, [-1], rule).converged


@pytest.mark.parametrize("start", [0, 30, -700, 5000])
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_solver_converges_from_distant_starts_with_aliased_columns(start, unit):
    group = np.repeat([0.0, 1.0], 4)
    x = np.c_[np.ones(8), group * unit, 1 - group]
    result = run_newton(build_logistic_loss(x, [0, 0, 0, 1, 0, 0, 1, 1]), [start, 0, 0])
    assert result.converged
    assert_allclose(special.expit(x @ result.last.coef), 0.25 + group / 4, 1e-5)


def test_separated_loss_converges_to_infimum():
    x = np.c_[np.ones(6), [1, 1, 0, 0, 0, 0]]
    result = run_newton(build_logistic_loss(x, [0, 1, 1, 1, 1, 1]), [0, 0])
    assert result.converged
    assert result.iterations < 15
    assert_allclose(result.last.loss, 4 * np.log(2), 1e-11)


def test_solver_converges_with_indefinite_hessian():
    def evaluate_loss(b):
        return QuadraticIterate(
            b, optimize.rosen(b), lambda: (optimize.rosen_der(b), optimize.rosen_hess(b))
        )

    assert_allclose(run_newton(evaluate_loss, [0, 3]).last.coef, 1, 1e-5)


def test_model_without_coefficients_converges():
    assert run_newton(build_logistic_loss(np.zeros((2, 0)), [0, 1]), []).converged
