"""The strategy by which a selection represents and fits the columns of its models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cmcformula.formula import BlockMatrix, Design
from cmcformula.numerics.linalg import Floats
from cmcformula.space import ModelSizes, ModelSpace

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood


@dataclass(frozen=True)
class Solver:
    """Passes every column to `likelihood`.

    A subclass may estimate a term that is in every model implicitly. A matrix `x` then omits that
    term's columns, while ranks, sizes and losses include them.
    """

    likelihood: Likelihood

    def build_blocks(self, design: Design) -> BlockMatrix:
        """Build the columns that the search selects from."""
        return design.build_blocks()

    def project_rounded_copies(self, x: Floats, intercept: bool) -> Floats:
        return self.likelihood.project_rounded_copies(x, intercept)

    def factor(self, x: Floats, intercept: bool) -> Floats:
        return self.likelihood.factor(x, intercept)

    def fit(self, x: Floats) -> Any:
        return self.likelihood.fit(x)

    def compute_sizes(self, space: ModelSpace, factor: Floats) -> tuple[ModelSizes, int, int]:
        """Return `ModelSizes`, the omitted column count, and those columns' size contribution."""
        return ModelSizes(space, factor[:, :-1], self.likelihood.obs.n), 0, 0

    def expand_columns(self, x: Floats, space: ModelSpace) -> tuple[Floats, ModelSpace]:
        """Return `x` and `space` with any omitted columns inserted. The units do not change."""
        return x, space
