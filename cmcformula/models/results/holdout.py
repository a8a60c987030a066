"""A holdout split: models are selected on one part of the rows and fitted to the other."""

import secrets
from dataclasses import dataclass

import numpy as np

from cmcformula.arguments import validate_integer
from cmcformula.errors import CmcError
from cmcformula.formula import Design, ImputedDesign
from cmcformula.likelihoods.cases import Cases
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.numerics.linalg import Ints


@dataclass(frozen=True)
class Holdout:
    """The design of all rows, each row's held-out case count, and the random seed of the split.

    `selection_source` is `design`, except in the imputed values of rows with cases in both parts.
    """

    design: Design
    selection_source: Design
    cases: Cases
    held_out_counts: Ints
    seed: int

    @property
    def nobs(self) -> int:
        return int(self.held_out_counts.sum())

    @property
    def selection_nobs(self) -> int:
        return int(self.cases.counts.sum()) - self.nobs

    def build_selection_design(self) -> Design:
        counts = self.cases.counts - self.held_out_counts
        return self._take_cases(self.selection_source, counts, "the rows that select")

    def select_terms(self, terms: tuple[str, ...]) -> Design:
        design = self.design.select_terms(terms)
        return self._take_cases(design, self.held_out_counts, "the rows held out")

    def _take_cases(self, design: Design, counts: Ints, name: str) -> Design:
        rows = np.flatnonzero(counts)
        taken = design.take_rows(rows, name)
        return (
            taken.replace_weights(counts[rows].astype(float)) if self.cases.has_repeats else taken
        )


def split_holdout(
    design: Design, likelihood: Likelihood, fraction: float, seed: int | None
) -> Holdout:
    """Hold out a random `fraction` of the cases or groups, independently of the response."""
    imputer = design.imputer if isinstance(design, ImputedDesign) else None
    # One seed= must reproduce both the imputations and the split.
    seed = imputer.seed if imputer and seed is None else seed
    seed = secrets.randbelow(10**9) if seed is None else validate_integer("seed", seed, minimum=0)
    cases, rng = Cases(likelihood), np.random.default_rng(seed)
    total = int(cases.block_counts.sum())
    n_held_out = round(fraction * total)
    if not 2 <= n_held_out <= total - 2:
        unit = "observations" if likelihood.obs.groups is None else "groups"
        raise CmcError(
            f"holdout={fraction:g} splits {total} {unit} into {total - n_held_out} and "
            f"{n_held_out}; each part requires at least 2, so set holdout closer to 0.5"
        )
    if cases.has_repeats:
        counts = cases.draw_counts(rng, n_held_out, with_replacement=False)
    else:
        counts = cases.draw_blocks(rng, n_held_out)
    selection_source = design
    if imputer:
        # Each part is imputed from its own cases, so that the two stay independent.
        parts = [cases.counts - counts, counts]
        design = imputer.build_design(parts)
        selection_source = imputer.build_design(parts[::-1]) if cases.has_repeats else design
    return Holdout(design, selection_source, cases, counts, seed)
