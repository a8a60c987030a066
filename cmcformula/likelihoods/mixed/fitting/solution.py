"""The result type of the mixed-model fitters."""

from dataclasses import dataclass

from cmcformula.likelihoods.mixed.random_effects.structure import VarianceComponent
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class MixedSolution:
    """The estimates for a set of linearly independent columns."""

    loss: float  # -2 loglik, or the REML criterion
    coef: Floats
    cov: Floats
    factor: Floats  # lme4's RX: the columns' triangular factor once the effects are eliminated
    sigma: float  # the residual standard deviation; 1 for binomial and Poisson models
    theta: Floats
    components: tuple[VarianceComponent, ...]  # one for each random term
    is_singular: bool
    converged: bool
