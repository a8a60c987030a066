"""na_action="impute": the imputations of a design, and of its resamples and holdout parts."""

import secrets
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_integer
from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.design.imputed import ImputedDesign, combine_designs
from cmcformula.formula.design.incomplete import (
    complete_design,
    find_imputed_columns,
    restore_incomplete,
)
from cmcformula.imputation.chains import run_chains
from cmcformula.imputation.frames import IMPUTATION_COUNT, MAX_IMPUTATION_COUNT, fill_rows
from cmcformula.imputation.outcome import ModelTraits, get_row_weights, scatter_rows
from cmcformula.imputation.problem import ImputationProblem
from cmcformula.imputation.terms import TermEncoder
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, Ints

# Frequency weights are scaled down to about this many cases, to bound the time of imputation.
_MAX_EXPANDED_ROWS = 20_000
# The cases of a row share its imputed values, which biases the fit if they are a larger fraction.
_MAX_SHARED_FRACTION = 0.02
_MAX_SHARED_COUNT = 5
_MAX_LISTED_NAMES = 12


@dataclass(frozen=True, eq=False, repr=False)
class ChainedImputer:
    """Imputes the predictors of `design`, which keeps the rows where they are missing."""

    design: Design
    traits: ModelTraits
    count: int
    seed: int

    @classmethod
    def from_arguments(
        cls, design: Design, likelihood: Likelihood, m: Any, seed: Any
    ) -> ChainedImputer:
        m = IMPUTATION_COUNT if m is None else m
        count = validate_integer("m", m, minimum=2, maximum=MAX_IMPUTATION_COUNT)
        seed = secrets.randbelow(10**9) if seed is None else seed
        traits = ModelTraits.from_likelihood(likelihood)
        return cls(design, traits, count, validate_integer("seed", seed, minimum=0))

    def __getstate__(self) -> dict[str, Any]:
        # The cached problem refers to columns that a pickled design omits.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _missing_counts(self) -> dict[str, int]:
        return find_imputed_columns(self.design)

    @cached_property
    def _encoder(self) -> TermEncoder:
        return TermEncoder(self.design, self._missing_counts)

    @cached_property
    def _problem(self) -> ImputationProblem:
        return self._encoder.build_problem(self.traits)

    @cached_property
    def _is_incomplete(self) -> Mask:
        frame, rows = self.design.spec.frame, self.design.positions
        masks = [frame.get_column(name).is_missing()[rows] for name in self._missing_counts]
        return np.any(masks, axis=0)

    def build_design(self, parts: Sequence[Ints] = ()) -> Design:
        """See `Imputer.build_design`. The result is an ordinary design if nothing is missing."""
        design, frame = self.design, self.design.spec.frame
        if not self._missing_counts:
            return complete_design(design, frame.get_original_table())
        self._validate_case_counts()
        self._encoder.validate_independence()
        identity = np.arange(frame.n_rows)
        sources = {name: np.tile(identity, (self.count, 1)) for name in self._missing_counts}
        # A row that has no case in any part still needs values.
        is_unassigned = ~np.any(parts, axis=0)
        for counts in parts or [design.weights]:
            is_included = (counts > 0) | is_unassigned
            rows = design.positions[is_included]
            for name, values in self._draw_sources(rows, counts[is_included]).items():
                sources[name][:, rows] = values
        tables = self._fill_tables(slice(None), sources)
        imputed = combine_designs([complete_design(design, table) for table in tables])
        return replace(imputed, imputer=self, notes=(self._format_note(), *imputed.notes))

    def impute_rows(
        self, positions: Ints, counts: Ints, held_out: Mask | None
    ) -> list[pd.DataFrame]:
        """See `Imputer.impute_rows`."""
        if held_out is None:
            return self._fill_tables(positions, self._draw_sources(positions, counts))
        sources = self._draw_sources(positions, counts, held_out & ~held_out.all())
        if held_out.all():
            return self._fill_tables(positions, sources)
        for name, values in self._draw_sources(positions[~held_out], counts[~held_out]).items():
            sources[name][:, ~held_out] = values
        return self._fill_tables(positions, sources)

    def update_design(
        self, design: ImputedDesign, formula: str, same_rows: bool, changes: Mapping[str, Any]
    ) -> Design | None:
        """See `Imputer.update_design`."""
        start = restore_incomplete(design.imputations[0], self.design)
        updated = start.update_formula(formula, same_rows, **changes)
        has_same_rows = not changes and np.array_equal(updated.positions, design.positions)
        if has_same_rows and _is_submodel(updated, self.design):
            return None
        return replace(self, design=updated).build_design()

    def _fill_tables(self, rows: Ints | slice, sources: Mapping[str, Ints]) -> list[pd.DataFrame]:
        extra_values = self._encoder.extra_values
        return fill_rows(self.design.spec.frame, rows, sources, self.count, extra_values)

    def _draw_sources(
        self, rows: Ints, counts: Ints | Floats, held_out: Mask | None = None
    ) -> dict[str, Ints]:
        """Impute `rows`, which have `counts` cases if the weights are frequencies. With
        `held_out`, use no response, and fit only to the other rows."""
        weights = scatter_rows(self.design, get_row_weights(self.design))[rows]
        problem, is_training, copies = self._problem, weights > 0, np.ones(len(rows), np.intp)
        if held_out is not None:
            problem, is_training = problem._replace(outcome=None), is_training & ~held_out
        if self.traits.has_frequency_weights:
            scale = min(max(_MAX_EXPANDED_ROWS, 2 * len(rows)) / counts.sum(), 1)
            copies = np.ceil(counts * scale).astype(np.intp).clip(1)
        rows, is_training = np.repeat(rows, copies), np.repeat(is_training, copies)
        rng = np.random.default_rng([self.seed, zlib.crc32(rows.astype("<i8").tobytes())])
        sources = run_chains(problem, rows, is_training, self.count, rng)
        return {name: values[:, copies.cumsum() - 1] for name, values in sources.items()}

    def _validate_case_counts(self) -> None:
        weights = self.design.weights
        largest = weights[self._is_incomplete].max()
        limit = max(_MAX_SHARED_FRACTION * weights.sum(), _MAX_SHARED_COUNT)
        if self.traits.has_frequency_weights and largest > limit:
            raise CmcError(
                f"an incomplete row counts {largest:g} of the {weights.sum():g} cases, and each "
                "case needs a separate imputed value; give each case a row, as in "
                "data.loc[data.index.repeat(data['n'])] for weights='n', and omit weights="
            )

    def _format_counts(self, max_count: int) -> str:
        counts = sorted(self._missing_counts.items(), key=lambda pair: -pair[1])
        return format_items([f"{name} ({n:,})" for name, n in counts], max_count, quoted=False)

    def _format_note(self) -> str:
        return (
            f"Imputed {self.count} times by chained equations (seed={self.seed}), in "
            f"{self._is_incomplete.sum():,} of {len(self._is_incomplete):,} rows: "
            f"{self._format_counts(_MAX_LISTED_NAMES)}."
        )

    @property
    def description(self) -> str:
        """See `Imputer.description`."""
        problem, is_survival = self._problem, self.design.response_kind == "survival"
        response = "the event status and Nelson-Aalen cumulative hazard"
        response = response if is_survival else "the response"
        sentences = [
            f"Missing values of {self._format_counts(len(problem.columns))}, in "
            f"{self._is_incomplete.sum():,} of {len(self._is_incomplete):,} rows, were assumed "
            f"missing at random and imputed {self.count} times by chained equations (random seed "
            f"{self.seed}), from the other terms of the full model and {response}",
            "Numbers were imputed by Bayesian linear regression with residuals or values from "
            "similar rows, and categories by Bayesian multinomial regression",
        ]
        if names := [*filter(problem.needs_outcome_model, problem.columns)]:
            sentences.append(
                f"For compatibility with the full model, draws of {', '.join(names)} were weighted "
                "by the likelihood of the response under a regression on all its terms"
            )
        if problem.groupings:
            sentences.append(f"The regressions had random effects for {problem.groupings[0].name}")
        return ". ".join(sentences) + "."


def _is_submodel(design: Design, full: Design) -> bool:
    """Return whether every part of the formula of `design` is in that of `full`."""

    def list_parts(each: Design) -> set[object]:
        spec = each.spec
        terms = {frozenset(term.variables) for term in each.terms}
        others = [spec.strata and spec.strata.groups.name, *(e.label for e in spec.random)]
        return {*terms, each.response_label, *each.offset_labels, *filter(None, others)}

    degrees = {
        frozenset([term.format_at_degree(degree)])
        for term in full.terms
        for degree in range(1, term.degree or 0)
    }
    return list_parts(design) <= list_parts(full) | degrees
