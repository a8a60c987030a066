"""The optional protocol of a likelihood that `simulate` can draw responses from."""

from typing import Any, Protocol

import numpy as np

from cmcformula.formula import Design
from cmcformula.likelihoods.rows import Rows
from cmcformula.numerics.linalg import Floats


class Simulator(Protocol):
    """Draws responses from a model whose parameters are known. A likelihood's optional
    ``make_simulator(dispersion, theta)`` validates these `simulate` arguments and returns one."""

    def compute_true_means(self, design: Design, eta: Floats) -> Rows:
        """Return rows whose response is the true mean at the linear predictor `eta`."""

    def draw_response(self, truth: Rows, rng: np.random.Generator) -> Any:
        """Return rows with a random response."""

    def compute_divergence(self, truth: Rows, estimate: Any) -> float:
        """Compute the Kullback-Leibler divergence of `estimate` from the true model."""
